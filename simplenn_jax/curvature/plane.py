"""The Gauss-Newton matrix restricted to a few directions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.base.trees import PyTree
from simplenn_jax.curvature.products import check_forward_mode, times_hessian
from simplenn_jax.kernels.vectors import dot
from simplenn_jax.models.protocol import Linear, Selective, just_apply
from simplenn_jax.objective.chunks import Chunk, over_chunks
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.objective import Objective, model_of, preparation
from simplenn_jax.objective.values import penalty_product


class Restricted(NamedTuple):
    matrix: Array  # u'Hv for each two directions, where H is G plus the regulariser's curvature.
    levels: dict[str, Array]  # The root mean square of the outputs of each site that has a bias, by its name.


def _has_bias(operation: Linear, weights: PyTree) -> bool:
    return "bias" in operation.roles(weights)


def curvature_along(
    objective: Objective, params: PyTree, directions: list[PyTree], data: Examples, key: Array | None
) -> Restricted:
    """Costs one Jv per direction, and no backward pass."""
    check_forward_mode(objective)
    model, prepare = model_of(objective), preparation(objective)

    def work(shared: tuple[PyTree, PyTree], chunk: Chunk) -> tuple[Restricted, None]:
        def outputs(prepared: PyTree) -> tuple[Array, dict[str, Array]]:
            squares = {}

            def visit(name: str, operation: Linear, weights: PyTree, x: Array) -> Array:
                y = just_apply(name, operation, weights, x)
                squares[name] = chunk.weighted(lax.stop_gradient(y).reshape(len(y), -1) ** 2).mean(1).sum()
                return y

            return model.scores(prepared, chunk.x, chunk.keys, Selective(_has_bias, visit)), squares

        z, push, squares = jax.linearize(outputs, shared[0], has_aux=True)
        with jax.named_scope("Jv"):
            jv = lax.map(push, shared[1])
        bjv = jax.vmap(lambda row: times_hessian(objective, z, chunk, row))(jv)
        return Restricted((jv[:, None] * bjv[None]).reshape(len(jv), len(jv), -1).sum(-1), squares), None

    with jax.named_scope("plane"):
        stacked = jax.tree.map(lambda *v: jnp.stack(v), *map(prepare, directions))
        (matrix, squares), _ = over_chunks(objective, work, (prepare(params), stacked), data, key)
        decayed = [penalty_product(objective, data, v) for v in directions]
        matrix += jnp.array([[dot(u, v) for u in directions] for v in decayed])
        return Restricted(matrix, jax.tree.map(jnp.sqrt, squares))
