"""The Gauss-Newton product v -> mean of J'BJv, in three forms that trade memory for time."""

import dataclasses
import functools
from typing import Any

import jax
from jax import Array

from simplenn_jax.base.errors import InputError, notice
from simplenn_jax.base.trees import PyTree, by_path, with_sources
from simplenn_jax.curvature.stored import StoredJacobian
from simplenn_jax.objective.chunks import Chunk, over_chunks
from simplenn_jax.objective.examples import Examples, in_groups
from simplenn_jax.objective.losses import hessian_product
from simplenn_jax.objective.objective import Objective, loss_of, model_of, preparation
from simplenn_jax.objective.values import summed_loss


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GaussNewton:
    """The matrix at `params` over `data`, with whatever its `form` keeps between products."""

    objective: Objective
    params: PyTree
    data: Examples
    key: Array | None
    kept: PyTree
    form: str = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Weight:
    """Stands for a weight among a chunk's residuals, so that no chunk keeps its own copy."""

    path: str = dataclasses.field(metadata={"static": True})


def times_hessian(objective: Objective, z: Array, chunk: Chunk, jv: Array) -> Array:
    product = functools.partial(hessian_product, loss_of(objective))
    return chunk.weighted(jax.vmap(product)(z, chunk.y, jv.reshape(z.shape)))


def check_forward_mode(objective: Objective) -> None:
    if not model_of(objective).has_forward_mode:
        raise InputError(
            "the model has a custom_vjp function, for which JAX has no Jacobian-vector product; write it "
            'with custom_jvp, or use SGD, Adam, Optax or NewtonCG(product="stored")'
        )


def linearise_chunk(objective: Objective, prepared: PyTree, chunk: Chunk) -> tuple[Array, Any]:
    """The outputs, and v -> Jv as a pytree whose leaves are the residuals."""
    check_forward_mode(objective)
    return jax.linearize(lambda p: model_of(objective).scores(p, chunk.x, chunk.keys), prepared)


def build(objective: Objective, params: PyTree, data: Examples, key: Array | None, form: str) -> GaussNewton:
    def keep(shared: tuple[PyTree, PyTree], chunk: Chunk) -> tuple[None, PyTree]:
        prepared = shared[1]
        if form == "stored":
            return None, StoredJacobian(objective, params, data).build(*shared, chunk)
        linearised = with_sources(lambda prepared: linearise_chunk(objective, prepared, chunk), prepared)
        return None, jax.tree.map(lambda leaf, path: _Weight(path) if path else leaf, *linearised)

    if model_of(objective).group > 1 and key is not None:
        data = in_groups(data, model_of(objective).group, key)
        if form == "stored":
            notice(
                "instances share statistics, so no Jacobian can be stored for each; the product is linearised"
            )
            form = "linearised"
    kept = None
    if form != "recomputed":
        with jax.named_scope("Jacobian"):
            _, kept = over_chunks(objective, keep, (params, preparation(objective)(params)), data, key)
    return GaussNewton(objective, params, data, key, kept, form)


def _matrix_free(matrix: GaussNewton, v: PyTree) -> PyTree:
    objective = matrix.objective

    def work(shared: tuple[PyTree, PyTree], chunk: Chunk) -> tuple[PyTree, None]:
        prepared, v = shared
        if chunk.all_stored is None:
            z, push = linearise_chunk(objective, prepared, chunk)
        else:
            weights = by_path(prepared)
            z, push = jax.tree.map(
                lambda leaf: weights[leaf.path] if isinstance(leaf, _Weight) else leaf,
                chunk.stored,
                is_leaf=lambda node: isinstance(node, _Weight),
            )
        with jax.named_scope("Jv"):
            u = times_hessian(objective, z, chunk, push(v))
        with jax.named_scope("JTv"):
            return jax.linear_transpose(push, v)(u)[0], None

    prepare = preparation(objective)
    direction, restore = jax.vjp(prepare, v)
    shared = prepare(matrix.params), direction
    return restore(over_chunks(objective, work, shared, matrix.data, matrix.key, matrix.kept)[0])[0]


def _from_stored(matrix: GaussNewton, v: PyTree) -> PyTree:
    jacobian = StoredJacobian(matrix.objective, matrix.params, matrix.data)

    def work(v: PyTree, chunk: Chunk) -> tuple[PyTree, None]:
        z, blocks = chunk.all_stored
        with jax.named_scope("Jv"):
            u = times_hessian(matrix.objective, chunk.own(z), chunk, jacobian.jv(blocks, chunk, v))
        with jax.named_scope("JTv"):
            return jacobian.jtv(blocks, chunk, u.reshape(len(u), -1), v), None

    with jax.named_scope("prepare_weights"):
        prepared, restore = jax.vjp(jacobian.prepare, v)
    product, _ = over_chunks(matrix.objective, work, prepared, matrix.data, stored=matrix.kept)
    return restore(product)[0]


def multiply(matrix: GaussNewton, v: PyTree) -> PyTree:
    """The mean of J'BJv over the data, without regulariser or damping."""
    with jax.named_scope("JTBJv"):
        return (_from_stored if matrix.form == "stored" else _matrix_free)(matrix, v)


def hessian_times(objective: Objective, params: PyTree, data: Examples, v: PyTree) -> PyTree:
    """The mean loss's true Hessian times v, in prediction and without the regulariser."""
    check_forward_mode(objective)
    model = model_of(objective)

    def work(shared: tuple[PyTree, PyTree], chunk: Chunk) -> tuple[PyTree, None]:
        slope = jax.grad(
            lambda params: summed_loss(objective, model.scores(model.prepare(params), chunk.x), chunk)
        )
        return jax.jvp(slope, shared[:1], shared[1:])[1], None

    return over_chunks(objective, work, (params, v), data)[0]
