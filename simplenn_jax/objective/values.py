"""f, its gradient, and the model's outputs."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from simplenn_jax.base.trees import PyTree, dot, dtype_of
from simplenn_jax.objective.chunks import Chunk, over_chunks
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.objective import Objective, loss_of, model_of


def weight_decay(objective: Objective, data: Examples, params: PyTree) -> Array:
    """1 / (C l), the regulariser's curvature."""
    return jnp.asarray(1 / (objective.C * data.total), dtype_of(params))


def penalty(objective: Objective, data: Examples, params: PyTree) -> Array:
    return weight_decay(objective, data, params) * dot(params, params) / 2


def summed_loss(objective: Objective, z: Array, chunk: Chunk) -> Array:
    with jax.named_scope("loss"):
        return chunk.weighted(jax.vmap(loss_of(objective))(z, chunk.y)).sum()


def value(objective: Objective, params: PyTree, data: Examples, key: Array | None = None) -> Array:
    """f, with the loss averaged over `data`."""

    model = model_of(objective)

    def work(prepared: PyTree, chunk: Chunk) -> tuple[Array, None]:
        return summed_loss(objective, model.scores(prepared, chunk.x, chunk.keys), chunk), None

    with jax.named_scope("fun"):
        loss, _ = over_chunks(objective, work, model.prepare(params), data, key)
        return loss + penalty(objective, data, params)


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
        prepared, restore = jax.vjp(model.prepare, params)
        (loss, slope), _ = over_chunks(objective, work, prepared, data, key)
        decay = weight_decay(objective, data, params)
        gradient = optax.tree.add_scale(restore(slope)[0], decay, params)
        return loss + penalty(objective, data, params), gradient


def score(objective: Objective, params: PyTree, data: Examples) -> tuple[Array, Array | None]:
    """The mean loss without dropout, and for class indices the accuracy. Class -1 is always wrong."""

    model = model_of(objective)

    def work(prepared: PyTree, chunk: Chunk) -> tuple[PyTree, None]:
        z = model.scores(prepared, chunk.x)
        correct = None
        if jnp.issubdtype(chunk.y.dtype, jnp.integer) and chunk.y.ndim == 1 and z.ndim == 2:
            correct = chunk.weighted((z.argmax(-1).astype(chunk.y.dtype) == chunk.y).astype(z.dtype)).sum()
        return (summed_loss(objective, z, chunk), correct), None

    with jax.named_scope("predict"):
        return over_chunks(objective, work, model.prepare(params), data)[0]
