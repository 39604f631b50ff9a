"""The Gauss-Newton model restricted to a few directions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.base.trees import PyTree
from simplenn_jax.curvature.products import linearise_chunk, times_hessian
from simplenn_jax.objective.chunks import Chunk, over_chunks
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.objective import Objective, model_of
from simplenn_jax.objective.values import summed_loss


class Plane(NamedTuple):
    """The mean loss at params + c.directions is about loss + c.slopes + c'(curvature)c / 2."""

    loss: Array
    slopes: Array
    curvature: Array


def plane_model(
    objective: Objective, params: PyTree, directions: list[PyTree], data: Examples, key: Array | None
) -> Plane:
    """Costs one Jv a direction, and no backward pass."""

    def work(shared: tuple[PyTree, PyTree], chunk: Chunk) -> tuple[Plane, None]:
        prepared, stacked = shared
        z, push = linearise_chunk(objective, prepared, chunk)
        loss, slope = jax.value_and_grad(summed_loss, 1)(objective, z, chunk)
        with jax.named_scope("Jv"):
            jv = lax.map(push, stacked)
        bjv = jax.vmap(lambda row: times_hessian(objective, z, chunk, row))(jv)
        jv, bjv = (rows.reshape(len(directions), -1) for rows in (jv, bjv))
        return Plane(loss, jv @ slope.ravel(), jv @ bjv.T), None

    with jax.named_scope("plane"):
        prepare = model_of(objective).prepare
        stacked = jax.tree.map(lambda *v: jnp.stack(v), *[prepare(d) for d in directions])
        return over_chunks(objective, work, (prepare(params), stacked), data, key)[0]
