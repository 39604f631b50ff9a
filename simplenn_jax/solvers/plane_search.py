"""The minimiser of the Gauss-Newton model on the plane of a direction and the previous step."""

import jax.numpy as jnp
import optax
from jax import Array

from simplenn_jax.base.trees import PyTree
from simplenn_jax.curvature.plane import curvature_along
from simplenn_jax.kernels.vectors import dot
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.objective import Objective


def plane_search(
    objective: Objective, params: PyTree, f: Array, gradient: PyTree, directions: list[PyTree], data: Examples
) -> tuple[PyTree, Array]:
    """The step, and the change of f that the model over `data` predicts for it."""
    (a, b), (_, d) = curvature_along(objective, params, directions, data, None).matrix
    slopes = jnp.stack([dot(gradient, u) for u in directions])
    # Far from its target, a robust loss has no curvature. It still cannot fall by more than it has left.
    least = jnp.where(f > 0, (slopes / (2 * f)) * slopes, 0)
    a = jnp.maximum(jnp.maximum(a, least[0]), jnp.finfo(a.dtype).tiny)
    d = jnp.maximum(d, least[1])
    schur = d - b / a * b
    # With no previous step, or one along the direction, the plane is a line.
    momentum = jnp.where(schur > 1e-4 * d, (b / a * slopes[0] - slopes[1]) / schur, 0)
    length = -(slopes[0] + momentum * b) / a
    step = optax.tree.add_scale(optax.tree.scale(length, directions[0]), momentum, directions[1])
    return step, (length * slopes[0] + momentum * slopes[1]) / 2
