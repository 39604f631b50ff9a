"""How pure functions become executables: XLA's options, and one compilation per shape."""

import contextlib
import dataclasses
import functools
import gc
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.core
import numpy as np
from jax import lax

from simplenn_jax.base import emitters
from simplenn_jax.base.backend import Backend, current_backend, tracing_for
from simplenn_jax.base.machine import share_of_mappings

T = TypeVar("T")
_REAL = (float, float | None, "float", "float | None")
_spent = threading.local()


def hyperparameters(cls: type[T]) -> type[T]:
    """Make a dataclass a pytree whose leaves are its fields of type `float`, or marked as traced."""

    def flatten(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
        fields = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        traced, static = (
            tuple(f.name for f in fields if f.type in _REAL or f.metadata.get("traced")),
            dict(vars(self)),
        )
        # A Python float is weakly typed, so it takes the parameters' dtype; and 1 compiles as 1.0.
        leaves = [float(v) if isinstance(v, int | np.number) else v for v in map(static.pop, traced)]
        return leaves, (traced, tuple(sorted(static.items())))

    def unflatten(layout: tuple[Any, ...], leaves: Any) -> Any:
        self = object.__new__(cls)  # Skips the checks, which cannot judge a tracer.
        self.__dict__.update([*zip(layout[0], leaves, strict=True), *layout[1]])
        return self

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    return cls


def _abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    kind = jax.typeof(leaf)
    sharding = leaf.sharding if isinstance(leaf, jax.Array) and leaf.committed else None
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


def _xla_options(backend: Backend, once: bool) -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        may_differ = backend.fast_math and jax.default_backend() == "gpu"
        return {"xla_gpu_deterministic_ops": False} if may_differ else {}
    options: dict[str, Any] = dict(emitters.compiler_options())
    if jax.__version_info__ < (0, 11):
        # This pass would remove each `optimization_barrier` before fusion, where we need them.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    if backend.low_memory:
        options["xla_cpu_experimental_ynn_fusion_type"] = ""  # See `backlog` in training/peak.py.
    if once:
        options["xla_backend_optimization_level"] = 1
    return options


def make_room(most: float = 0.5) -> None:
    """Forget every compiled program if the process uses over the share `most` of its memory mappings.

    From jaxlib 0.11, each CPU kernel takes three, and XLA crashes when none is left. Only the shell calls it.
    """
    if share_of_mappings() > most:
        _compile.cache_clear()
        jax.clear_caches()
        gc.collect()


def compile_seconds() -> float:
    """The time that this thread has spent on tracing and compiling."""
    return getattr(_spent, "seconds", 0.0)


def working_seconds() -> float:
    """A clock that stands still while this thread compiles."""
    return time.perf_counter() - compile_seconds()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """The time within it counts as compiling."""
    began = working_seconds()
    try:
        yield
    finally:
        _spent.seconds = time.perf_counter() - began


@functools.lru_cache(maxsize=48)
def _compile(
    function: Callable[..., Any], tree: Any, leaves: Any, backend: Backend, once: bool, _numerics: Any
) -> Any:
    lowered = jax.jit(function).lower(*jax.tree.unflatten(tree, leaves))
    return lowered.compile(_xla_options(backend, once))


def executable(
    function: Callable[..., T], *args: Any, backend: Backend | None = None, once: bool = False
) -> Callable[..., T]:
    """Compile `function` for arguments like `args`, or find it compiled. Nothing runs.

    A program that runs only `once` is optimised less, which compiles it several times sooner.
    """
    backend = backend or current_backend()
    leaves, tree = jax.tree.flatten(args)
    with compiling(), tracing_for(backend):
        numerics = [jax.config.values[name] for name in ("jax_enable_x64", "jax_default_matmul_precision")]
        return _compile(function, tree, tuple(map(_abstract, leaves)), backend, once, tuple(numerics))


def is_tracing(*args: Any) -> bool:
    """Whether a JAX transformation encloses this call."""
    # Under `jit` even an operation on constants gives a tracer.
    return any(isinstance(x, jax.core.Tracer) for x in (*jax.tree.leaves(args), lax.neg(np.float32(0))))


def call(function: Callable[..., T], *args: Any, backend: Backend | None = None, once: bool = False) -> T:
    """`function(*args)`, compiled. XLA takes options only for an outermost function."""
    if is_tracing(args):
        with tracing_for(backend or current_backend()):
            return jax.jit(function)(*args)
    return executable(function, *args, backend=backend, once=once)(*args)
