"""Step sizes from the Gauss-Newton model, on the plane of a direction and the previous step."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from simplenn_jax.base.trees import PyTree, dot
from simplenn_jax.curvature.plane import plane_model
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.objective import Objective
from simplenn_jax.objective.values import penalty, value

# On a noisy gradient the best momentum for one step is too little for the steps after it.
_NOISY_MOMENTUM = 0.7
# A few instances measure the curvature roughly, so a step keeps this share of the earlier measurements.
_SMOOTHING = 0.7


class Batch(NamedTuple):
    """A batch's gradient, and the `parts` of it, each `sample(i)`, on which curvature is measured.

    `trust` in (0, 1] shortens the step along a noisy gradient; `whole` says that it has no noise.
    """

    gradient: PyTree
    whole: Array
    trust: Array
    sample: Callable[[Array], Examples]
    parts: Array
    key: Array


class Move(NamedTuple):
    """The step, the change of f that the model predicts, and the actual change over that.

    `stiffness` is the running mean of d'Hd / g'd, whose inverse is the model's best length along d.
    """

    step: PyTree
    predicted: Array
    ratio: Array
    stiffness: Array


def _mean_over_parts(measure: Callable[[Examples], PyTree], batch: Batch) -> PyTree:
    one = jax.jit(lambda part: measure(batch.sample(part)))
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, batch.parts))
    total = lax.fori_loop(
        jnp.int32(0), batch.parts, lambda part, total: optax.tree.add(total, one(part)), zeros
    )
    return jax.tree.map(lambda leaf: leaf / batch.parts.astype(leaf.dtype), total)


def _coefficients(slopes: Array, matrix: Array, batch: Batch, stiffness: Array) -> tuple[Array, Array]:
    """c and the new stiffness, where c[1] is the momentum. Without noise, c minimises slopes.c + c'Mc / 2."""
    (a, b), (_, d) = matrix
    tiny = jnp.finfo(a.dtype).tiny
    a = jnp.maximum(a, tiny)
    schur = d - b / a * b
    # With no previous step, or one along the direction, the plane is a line.
    momentum = jnp.where(schur > 1e-4 * d, (b / a * slopes[0] - slopes[1]) / schur, 0)
    exact = jnp.stack([-(slopes[0] + momentum * b) / a, momentum])

    measured = a / jnp.maximum(slopes[0], tiny)
    stiffness = jnp.where(stiffness == 0, measured, _SMOOTHING * stiffness + (1 - _SMOOTHING) * measured)
    noisy = jnp.stack([-batch.trust / stiffness, jnp.full_like(a, _NOISY_MOMENTUM)])
    return jnp.where(batch.whole, exact, noisy), stiffness


def plane_search(
    objective: Objective,
    params: PyTree,
    directions: list[PyTree],
    batch: Batch,
    decay: Array,
    damping: Array,
    stiffness: Array,
) -> Move:
    """`directions` are the preconditioned gradient and the previous step; `decay` is 1 / (C l).

    `stiffness` is that of the previous move, or 0 if there is none.
    """
    plane = _mean_over_parts(lambda data: plane_model(objective, params, directions, data, batch.key), batch)
    gram = jnp.array([[dot(u, v) for u in directions] for v in directions])
    slopes = jnp.stack([dot(batch.gradient, u) for u in directions])
    matrix = plane.curvature + decay * gram
    c, stiffness = _coefficients(slopes, matrix + damping * gram, batch, stiffness)
    step = optax.tree.add_scale(optax.tree.scale(c[0], directions[0]), c[1], directions[1])
    moved = optax.tree.add(params, step)

    # The sample's own slope is known, so what is left of its change is the model's error alone.
    loss = _mean_over_parts(
        lambda data: value(objective, moved, data, batch.key) - penalty(objective, data, moved), batch
    )
    error = loss - (plane.loss + c @ plane.slopes + c @ plane.curvature @ c / 2)
    rounding = 16 * jnp.finfo(loss.dtype).eps * (jnp.abs(plane.loss) + decay * dot(params, params))
    predicted = c @ slopes + c @ matrix @ c / 2
    # Momentum can make the prediction rise, so the error is set against the direction's own gain too.
    gain = jnp.maximum(jnp.abs(predicted), jnp.abs(c[0] * slopes[0]) / 2)
    return Move(step, predicted, jnp.where(error <= rounding, 1, 1 - error / gain), stiffness)
