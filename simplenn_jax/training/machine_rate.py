"""The machine's rate of matrix products: the limit for any function's GFLOP/s."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from simplenn_jax.base.backend import multiplying
from simplenn_jax.base.compiling import executable
from simplenn_jax.kernels.convolution import convolve, prepared_kernel
from simplenn_jax.kernels.windows import Geometry
from simplenn_jax.objective.execution import SHARED, replicate
from simplenn_jax.training.loop import run_timed

_REPEATS, _LAYER = 8, Geometry(size=3, stride=1, padding=1, pool=1)


def _powers(a: Array) -> Array:
    return lax.fori_loop(0, _REPEATS, lambda _, product: product @ a, a)


def matrix_product_rate(mesh: Mesh, dtype: type | np.dtype = jnp.float32) -> float:
    """GFLOP/s with every device multiplying square matrices at once; the best of several tries."""
    size = 768 if jax.default_backend() == "cpu" else 4096
    a = replicate(mesh, np.full((size, size), 1 / size, dtype))
    program = executable(jax.shard_map(_powers, mesh=mesh, in_specs=SHARED, out_specs=SHARED), a)
    return 2 * size**3 * _REPEATS * mesh.size / min(run_timed(program, a)[1] for _ in range(5)) / 1e9


def _layer_gradients(bfloat16: bool, x: Array, kernel: Array) -> tuple[Array, Array]:
    def layer(x: Array, kernel: Array) -> Array:
        return convolve(prepared_kernel(kernel, _LAYER, x.shape[1:]), None, x, None, _LAYER)[0]

    def both_ways(_: Any, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        y, pull = jax.vjp(layer, *pair)
        return pull(y)

    with multiplying(bfloat16):
        return lax.fori_loop(0, _REPEATS, both_ways, (x, kernel))


def layer_rate(mesh: Mesh, bfloat16: bool) -> float:
    """Textbook GFLOP/s of one device in a typical convolution's gradient, while all devices do the same."""
    images, width = (32, 64) if jax.default_backend() == "cpu" else (512, 256)
    x, kernel = np.zeros((images, 8, 8, width), np.float32), np.zeros((3, 3, width, width), np.float32)
    arrays, gradients = replicate(mesh, (x, kernel)), functools.partial(_layer_gradients, bfloat16)
    program = executable(
        jax.shard_map(gradients, mesh=mesh, in_specs=SHARED, out_specs=SHARED, check_vma=False), *arrays
    )
    return 6 * x.size * 9 * width * _REPEATS / min(run_timed(program, *arrays)[1] for _ in range(8)) / 1e9
