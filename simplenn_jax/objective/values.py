"""f, its gradient, and the model's outputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from simplenn_jax.base.trees import PyTree, by_path, dtype_of, replaced
from simplenn_jax.kernels.vectors import dot
from simplenn_jax.models.sites import anatomy
from simplenn_jax.objective.chunks import Chunk, over_chunks
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.objective import C_of, Objective, loss_of, model_of, preparation


def weight_decay(objective: Objective, data: Examples, params: PyTree) -> Array:
    """1 / (C l), the regulariser's curvature."""
    return jnp.asarray(1 / (C_of(objective, data.y, data.total) * data.total), dtype_of(params))


def only_weights(objective: Objective, data: Examples, tree: PyTree) -> PyTree:
    """`tree` with zeros in place of the model's state."""
    held, leaves = anatomy(model_of(objective), tree, data.instance).held, by_path(tree)
    return replaced(tree, {path: jnp.zeros_like(leaves[path]) for path in held})


def pulled(objective: Objective, data: Examples, params: PyTree) -> PyTree:
    """What the regulariser measures."""
    return only_weights(
        objective, data, params if objective.anchor is None else optax.tree.sub(params, objective.anchor)
    )


def penalty(objective: Objective, data: Examples, params: PyTree) -> Array:
    weights = pulled(objective, data, params)
    return weight_decay(objective, data, params) * dot(weights, weights) / 2


def penalty_gradient(objective: Objective, data: Examples, params: PyTree) -> PyTree:
    return optax.tree.scale(weight_decay(objective, data, params), pulled(objective, data, params))


def penalty_product(objective: Objective, data: Examples, v: PyTree) -> PyTree:
    """The regulariser's Hessian times v."""
    return optax.tree.scale(weight_decay(objective, data, v), only_weights(objective, data, v))


def predicted(objective: Objective, prepared: PyTree, x: PyTree) -> Array:
    """The outputs in prediction."""
    if not objective.mirror:
        return model_of(objective).scores(prepared, x)
    return lax.map(lambda x: model_of(objective).scores(prepared, x), jnp.stack([x, x[:, :, ::-1]])).mean(0)


def summed_loss(objective: Objective, z: Array, chunk: Chunk) -> Array:
    with jax.named_scope("loss"):
        return chunk.weighted(jax.vmap(loss_of(objective))(z, chunk.y)).sum()


def value(objective: Objective, params: PyTree, data: Examples, key: Array | None = None) -> Array:
    """f, with the loss averaged over `data`."""

    model = model_of(objective)

    def work(prepared: PyTree, chunk: Chunk) -> tuple[Array, None]:
        return summed_loss(objective, model.scores(prepared, chunk.x, chunk.keys), chunk), None

    with jax.named_scope("fun"):
        loss, _ = over_chunks(objective, work, preparation(objective)(params), data, key)
        return loss + penalty(objective, data, params)


def blank_loss(objective: Objective, params: PyTree, data: Examples) -> Array:
    """The mean loss if every output were zero."""
    model = model_of(objective)

    def work(params: PyTree, chunk: Chunk) -> tuple[Array, None]:
        z = jax.eval_shape(lambda params, x: model.scores(model.prepare(params), x), params, chunk.x)
        return summed_loss(objective, jnp.zeros_like(z), chunk), None

    return over_chunks(objective, work, params, data)[0]


def value_and_gradient(
    objective: Objective, params: PyTree, data: Examples, key: Array | None = None
) -> tuple[Array, PyTree]:
    model = model_of(objective)

    def work(prepared: PyTree, chunk: Chunk) -> tuple[PyTree, None]:
        z, pull = jax.vjp(lambda p: model.scores(p, chunk.x, chunk.keys), prepared)
        loss, slope = jax.value_and_grad(summed_loss, 1)(objective, z, chunk)
        with jax.named_scope("JTv"):
            return (loss, pull(slope)[0]), None

    with jax.named_scope("fungrad_minibatch"):
        prepared, restore = jax.vjp(preparation(objective), params)
        (loss, slope), _ = over_chunks(objective, work, prepared, data, key)
        gradient = optax.tree.add(restore(slope)[0], penalty_gradient(objective, data, params))
        return loss + penalty(objective, data, params), gradient


class Score(NamedTuple):
    """In prediction."""

    loss: Array  # The mean over the instances.
    squared_loss: Array  # The mean of its square.
    rows: tuple[Array, Array, Array] | None  # Decisions, targets and whether each counts, by chunk.


def score(objective: Objective, params: PyTree, data: Examples, decide: Callable[[Array], Any]) -> Score:
    """`decide` maps a batch of outputs to what should be kept of them, or to None."""

    def work(prepared: PyTree, chunk: Chunk) -> tuple[PyTree, PyTree]:
        z = predicted(objective, prepared, chunk.x)
        losses = chunk.weighted(jax.vmap(loss_of(objective))(z, chunk.y))
        decisions = decide(z)
        kept = None if decisions is None else (decisions, chunk.y, chunk.weight > 0)
        return (losses.sum(), (losses**2).sum()), kept

    with jax.named_scope("predict"):
        (loss, squared_loss), rows = over_chunks(objective, work, preparation(objective)(params), data)
        return Score(loss, squared_loss, rows)
