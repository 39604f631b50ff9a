"""The machine's rate of matrix products: the limit for any function's GFLOP/s."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from simplenn_jax.base.compiling import executable, multiplying
from simplenn_jax.objective.execution import SHARED, replicate
from simplenn_jax.training.observers import run_timed

_REPEATS = 8


def _powers(a: Array) -> Array:
    return lax.fori_loop(0, _REPEATS, lambda _, product: product @ a, a)


def matrix_product_rate(mesh: Mesh, dtype: type | np.dtype = jnp.float32) -> float:
    """GFLOP/s with every device multiplying square matrices at once; the best of several tries."""
    size = 768 if jax.default_backend() == "cpu" else 4096
    a = replicate(mesh, np.full((size, size), 1 / size, dtype))
    program = executable(jax.shard_map(_powers, mesh=mesh, in_specs=SHARED, out_specs=SHARED), a)
    return 2 * size**3 * _REPEATS * mesh.size / min(run_timed(program, a)[1] for _ in range(5)) / 1e9


def _layer_products(bfloat16: bool, tiles: Array, kernel: Array) -> tuple[Array, Array]:
    def both_ways(_: Any, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        y, pull = jax.vjp(jnp.matmul, *pair)
        return pull(y)

    with multiplying(bfloat16):
        return lax.fori_loop(0, _REPEATS, both_ways, (tiles, kernel))


def layer_rate(mesh: Mesh, bfloat16: bool) -> float:
    """GFLOP/s of one device in a typical convolution's three products, while every device does the same."""
    rows, width = (512, 64) if jax.default_backend() == "cpu" else (32_768, 256)
    arrays = replicate(
        mesh, (np.zeros((16, rows, width), np.float32), np.zeros((16, width, width), np.float32))
    )
    products = jax.shard_map(
        functools.partial(_layer_products, bfloat16), mesh=mesh, in_specs=SHARED, out_specs=SHARED
    )
    program = executable(products, *arrays)
    return 6 * 16 * rows * width**2 * _REPEATS / min(run_timed(program, *arrays)[1] for _ in range(8)) / 1e9
