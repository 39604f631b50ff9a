"""The minimiser of the Gauss-Newton model on the plane of a direction and the previous step."""

import jax.numpy as jnp
import optax
from jax import Array

from simplenn_jax.base.trees import PyTree, dot
from simplenn_jax.curvature.plane import curvature_along
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.objective import Objective


def plane_search(
    objective: Objective, params: PyTree, gradient: PyTree, directions: list[PyTree], data: Examples
) -> tuple[PyTree, Array]:
    """The step, and the change of f that the model over `data` predicts for it."""
    (a, b), (_, d) = curvature_along(objective, params, directions, data, None).matrix
    slopes = jnp.stack([dot(gradient, u) for u in directions])
    a = jnp.maximum(a, jnp.finfo(a.dtype).tiny)
    schur = d - b / a * b
    # With no previous step, or one along the direction, the plane is a line.
    momentum = jnp.where(schur > 1e-4 * d, (b / a * slopes[0] - slopes[1]) / schur, 0)
    length = -(slopes[0] + momentum * b) / a
    step = optax.tree.add_scale(optax.tree.scale(length, directions[0]), momentum, directions[1])
    return step, (length * slopes[0] + momentum * slopes[1]) / 2
