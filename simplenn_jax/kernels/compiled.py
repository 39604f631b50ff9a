"""The library that is built from `native/`, and its handlers as JAX primitives."""

import ctypes
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from simplenn_jax.base.backend import current_backend
from simplenn_jax.base.errors import InputError

# In the order of `Instructions` in native/handlers.cc. Each includes those before it.
INSTRUCTION_SETS = ("xla", "avx2", "avx512", "avx512bf16")
NONE, AVX2, AVX512, BFLOAT16 = range(4)


@functools.cache
def library() -> ctypes.CDLL | None:
    spec = importlib.util.find_spec(f"{__package__}._native")
    return None if spec is None or spec.origin is None else ctypes.CDLL(spec.origin)


def best_instructions() -> int:
    return found.simplenn_instructions() if (found := library()) else NONE


def why_missing() -> str | None:
    """What keeps the compiled kernels from running here, if anything does."""
    if jax.default_backend() != "cpu":
        return f"they are for CPUs, and this run is on a {jax.default_backend().upper()}"
    if library() is None:
        return "they were not built; on Linux for x86-64, install g++, and then this package again"
    return None if best_instructions() else "this processor lacks AVX2"


def kernels_for(choice: str) -> str:
    """The value of `Backend.kernels` for that of `--kernels`."""
    if choice == "compiled" and (cause := why_missing()):
        raise InputError(f"--kernels compiled cannot be had, because {cause}")
    return "xla" if choice == "xla" or why_missing() else INSTRUCTION_SETS[instructions(jnp.float32)]


def instructions(dtype: Any) -> int:
    """The set that the trace under way may use for arrays of `dtype`."""
    backend = current_backend()
    if backend.platform != "cpu" or dtype != jnp.float32:
        return NONE
    return best_instructions() if backend.kernels == "auto" else INSTRUCTION_SETS.index(backend.kernels)


def absent(dtype: Any = np.float32) -> Array:
    """An empty array, for an operand that is not there.

    It is made in the trace. A constant would be passed into `shard_map`, where it crashes jaxlib 0.11.
    """
    return jnp.zeros(0, dtype)


@functools.cache
def _registered(name: str) -> str:
    target = f"simplenn_{name}"
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(library(), target)), platform="cpu")
    return target


def _attribute(value: Any) -> Any:
    """A static argument must be hashable, so a tuple stands for an array, and a named one for a struct."""
    if hasattr(value, "_asdict"):
        return value._asdict()
    return np.array(value) if isinstance(value, tuple) else value


def handler(
    name: str,
    reference: Callable[..., Sequence[Array]],
    results: Callable[..., Sequence[Any]],
    in_place: bool = False,
) -> Primitive:
    """A primitive that calls the handler `name`, with its static arguments as the attributes.

    `reference` computes the same in JAX. It stands in on other platforms, in exports, and for any
    derivative that the caller gives no rule for. `results` gives the results' abstract values. A static
    `shapes` is for those two alone. If `in_place`, the result may take the first operand's memory.
    """
    primitive = Primitive(f"compiled_{name}")
    primitive.multiple_results = True
    plain = mlir.lower_fun(reference, multiple_results=True)

    def on_cpu(context: Any, *operands: Any, **static: Any) -> Any:
        if context.module_context.lowering_parameters.for_export:
            return plain(context, *operands, **static)
        static.pop("shapes", None)
        static = {key: _attribute(value) for key, value in static.items()}
        aliases = {0: 0} if in_place else None
        return jax.ffi.ffi_lowering(_registered(name), operand_output_aliases=aliases)(
            context, *operands, **static
        )

    def jvp(primals: Sequence[Array], tangents: Sequence[Any], **static: Any) -> Any:
        filled = tuple(map(ad.instantiate_zeros, tangents))
        return jax.jvp(functools.partial(reference, **static), tuple(primals), filled)

    def batch(operands: Sequence[Array], axes: Sequence[Any], **static: Any) -> Any:
        def one(mapped: list[Array | None]) -> Any:
            parts = [whole if part is None else part for whole, part in zip(operands, mapped, strict=True)]
            return primitive.bind(*parts, **static)

        stacks = [None if i is None else jnp.moveaxis(a, i, 0) for a, i in zip(operands, axes, strict=True)]
        found = lax.map(one, stacks)
        return found, [0] * len(found)

    @functools.lru_cache(maxsize=64)
    def jitted(**static: Any) -> Callable[..., Any]:
        return jax.jit(functools.partial(primitive.bind, **static))

    def eagerly(*operands: Array, **static: Any) -> Any:
        with jax.disable_jit(False):
            return jitted(**static)(*operands)

    primitive.def_impl(eagerly)
    primitive.def_abstract_eval(results)
    mlir.register_lowering(primitive, plain)
    mlir.register_lowering(primitive, on_cpu, platform="cpu")
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = batch
    return primitive
