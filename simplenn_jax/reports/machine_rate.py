"""The machine's rate of matrix products: the limit for any function's GFLOP/s."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from simplenn_jax.base.compiling import executable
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
