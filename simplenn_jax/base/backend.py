"""The one value that says how a function becomes a program."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax


class Backend(NamedTuple):
    """`executable` takes it, and has it in the key of its cache.

    Users' layers and functions cannot carry it down to our kernels. So for the length of a trace it
    is the value of a JAX context, which JAX has in the keys of its own caches.
    """

    platform: str  # Whose forms are traced: "cpu", "gpu", "tpu", or "portable" for an export.
    bfloat16: bool = False  # Our kernels round their operands to bfloat16, and sum in float32.
    fast_math: bool = False  # An accelerator may take less precise products, and kernels that do not repeat.
    low_memory: bool = False  # On CPU, slower matrix products that leave no backlog.
    kernels: str = "auto"  # "xla", or an instruction set of the compiled kernels; by default the best one.


_traced = jax.make_user_context(None)


def current_backend() -> Backend:
    """That of the trace under way; outside any, the plainest one for JAX's devices."""
    return _traced.value or Backend(jax.default_backend())


def for_cpu() -> bool:
    """Whether the forms that XLA's CPU compiler needs are being traced."""
    return current_backend().platform == "cpu"


def multiplies_in_bfloat16() -> bool:
    return current_backend().bfloat16


@contextlib.contextmanager
def tracing_for(backend: Backend) -> Iterator[None]:
    """Products have full precision unless the user asked for less, and a key has one stream of bits."""
    chosen = jax.config.values["jax_default_matmul_precision"]
    precision = "default" if backend.bfloat16 else chosen or ("default" if backend.fast_math else "highest")
    with _traced(backend), jax.default_matmul_precision(precision), jax.threefry_partitionable(True):
        yield


def with_kernels(kernels: str) -> contextlib.AbstractContextManager[Any]:
    """For every program that is compiled within it."""
    return _traced(current_backend()._replace(kernels=kernels))


def fixed_numerics() -> contextlib.AbstractContextManager[None]:
    """For a function that users may call under a `jit` of their own."""
    return tracing_for(current_backend())


def multiplying(bfloat16: bool) -> contextlib.AbstractContextManager[None]:
    """For the parts of a program that may round: the model, and not its factors or the solver's sums."""
    return tracing_for(current_backend()._replace(bfloat16=bfloat16))
