"""How pure functions become executables: precision, XLA's options, and one compilation a shape."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.core
import numpy as np
from jax import lax

from simplenn_jax.machine import xla_cpu_options

T = TypeVar("T")


@contextlib.contextmanager
def fixed_numerics() -> Iterator[None]:
    """Full-precision products unless the user asked for less, and one stream of random bits a key."""
    precision = jax.config.values["jax_default_matmul_precision"] or "highest"
    with jax.default_matmul_precision(precision), jax.threefry_partitionable(True):
        yield


def hyperparameters(*traced: str) -> Callable[[type[T]], type[T]]:
    """Make a frozen dataclass a pytree whose leaves are the `traced` fields; the rest is static."""

    def register(cls: Any) -> Any:
        static = [field.name for field in dataclasses.fields(cls) if field.name not in traced]

        def flatten(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
            # A Python float is weakly typed, so it takes the parameters' dtype; and 1 compiles as 1.0.
            leaves = [getattr(self, name) for name in traced]
            leaves = [float(v) if isinstance(v, int | np.number) else v for v in leaves]
            return leaves, tuple(getattr(self, name) for name in static)

        def unflatten(constants: tuple[Any, ...], leaves: Any) -> Any:
            self = object.__new__(cls)  # Skips the checks, which cannot judge a tracer.
            self.__dict__.update(zip((*static, *traced), (*constants, *leaves), strict=True))
            return self

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)
        return cls

    return register


def _abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    kind = jax.typeof(leaf)
    sharding = leaf.sharding if isinstance(leaf, jax.Array) and leaf.committed else None
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


def _cpu_options(args: tuple[Any, ...]) -> dict[str, Any]:
    options: dict[str, Any] = dict(xla_cpu_options())
    if jax.__version_info__ < (0, 11):
        # This pass would remove each `optimization_barrier` before fusion, where we need them.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    if any(getattr(argument, "low_memory", False) for argument in args):
        options["xla_cpu_experimental_ynn_fusion_type"] = ""  # See `backlog` in memory/peak.py.
    return options


@functools.lru_cache(maxsize=48)
def _compile(function: Callable[..., Any], tree: Any, leaves: tuple[Any, ...], _settings: Any) -> Any:
    args = jax.tree.unflatten(tree, leaves)
    lowered = jax.jit(function).lower(*args)
    return lowered.compile(_cpu_options(args) if jax.default_backend() == "cpu" else None)


def executable(function: Callable[..., T], *args: Any) -> Callable[..., T]:
    """Compile `function` for arguments like `args`, or find it compiled. Nothing runs."""
    leaves, tree = jax.tree.flatten(args)
    with fixed_numerics():
        settings = [jax.config.values[name] for name in ("jax_enable_x64", "jax_default_matmul_precision")]
        return _compile(function, tree, tuple(map(_abstract, leaves)), tuple(settings))


def is_tracing(*args: Any) -> bool:
    """Whether a JAX transformation encloses this call."""
    # Under `jit` even an operation on constants gives a tracer.
    return any(isinstance(x, jax.core.Tracer) for x in (*jax.tree.leaves(args), lax.neg(np.float32(0))))


def call(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, compiled. XLA takes options only for an outermost function."""
    if is_tracing(args):
        with fixed_numerics():
            return jax.jit(function)(*args)
    return executable(function, *args)(*args)
