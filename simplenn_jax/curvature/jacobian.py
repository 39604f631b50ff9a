"""The rows A of the Jacobian with which G is the mean of A'A, and their products with a vector.

For one instance A = sqrt(weight) R' J, where R R' is the loss's Hessian B. Only one chunk's rows
exist at a time.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from simplenn_jax.base.instances import length, rows_at
from simplenn_jax.base.trees import PyTree, by_path, replaced
from simplenn_jax.models.protocol import Piece, Predictor
from simplenn_jax.models.sites import anatomy
from simplenn_jax.objective.chunks import Chunk
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.objective import Objective, class_weight, model_of, plain_loss

# So many rows or columns of one part's Jacobian are computed at once.
_AT_ONCE = 16


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Coordinates:
    """Some weights, one after another in a vector."""

    paths: tuple[str, ...]

    @staticmethod
    def of(objective: Objective, params: PyTree, data: Examples) -> "Coordinates":
        """All of them, without the model's state."""
        roles = anatomy(model_of(objective), params, data.instance).roles
        return Coordinates(tuple(path for path in by_path(params) if path in roles))

    def vector(self, tree: PyTree) -> Array:
        leaves = by_path(tree)
        return jnp.concatenate([leaves[path].ravel() for path in self.paths])

    def into(self, tree: PyTree, vector: Array) -> PyTree:
        """`tree` with these weights from `vector`."""
        leaves = by_path(tree)
        parts = jnp.split(vector, np.cumsum([leaves[path].size for path in self.paths])[:-1])
        pairs = zip(self.paths, parts, strict=True)
        return replaced(tree, {path: part.reshape(leaves[path].shape) for path, part in pairs})

    def direction(self, like: PyTree, vector: Array) -> PyTree:
        """With zeros for all other leaves."""
        return self.into(jax.tree.map(jnp.zeros_like, like), vector)


def _for_units(function: Callable[[Array], Array], size: int, dtype: np.dtype) -> Array:
    def one(place: Array) -> Array:
        return function(jax.nn.one_hot(place, size, dtype=dtype))

    if size == 1:
        return function(jnp.ones(1, dtype))[None]
    return lax.map(one, jnp.arange(size, dtype=jnp.int32), batch_size=_AT_ONCE)


def _piece_jacobian(model: Predictor, piece: Piece, params: PyTree, axes: Coordinates, scale: Array) -> Array:
    """Each part's, by rows or by columns, whichever are fewer."""
    leaves, point = by_path(params), axes.vector(params)
    weights = {path: leaves[path] for path in axes.paths}
    outputs = jax.eval_shape(piece.outputs, params, rows_at(piece.parts, 0)).size
    scales = jnp.repeat(scale, length(piece.parts) * outputs // len(scale)).reshape(-1, outputs)

    def by_rows(part: PyTree, scale: Array) -> Array:
        _, pull = jax.vjp(lambda weights: piece.outputs(replaced(params, weights), part), weights)
        return _for_units(lambda unit: axes.vector(pull(scale * unit)[0]), outputs, point.dtype)

    def by_columns(part: PyTree, scale: Array) -> Array:
        _, push = jax.linearize(lambda point: scale * piece.outputs(axes.into(params, point), part), point)
        return _for_units(push, len(point), point.dtype).T

    one = by_columns if len(point) < outputs and model.has_forward_mode else by_rows
    return jax.vmap(one)(piece.parts, scales).reshape(len(scale), -1, len(point))


def jacobian(
    model: Predictor, params: PyTree, axes: Coordinates, x: PyTree, keys: Array | None, scale: Array
) -> Array:
    """J of a batch, as (instances, outputs, weights), times each instance's `scale`."""
    with jax.named_scope("Jacobian"):
        return jnp.concatenate(
            [_piece_jacobian(model, piece, params, axes, scale) for piece in model.pieces(x, keys)], 1
        )


def times_root(objective: Objective, z: Array, chunk: Chunk, u: Array) -> Array:
    """sqrt(weight) R u for each instance, as (instances, outputs) like `u`."""

    def one(z: Array, y: PyTree, u: Array) -> Array:
        factor = jnp.sqrt(class_weight(objective, y, z.dtype))
        return factor * plain_loss(objective).hessian_root(z, y, u.reshape(z.shape)).ravel()

    return chunk.half_weighted(jax.vmap(one)(z, chunk.y, u))


def times_root_transposed(objective: Objective, z: Array, chunk: Chunk, v: Array) -> Array:
    v = v.reshape(len(v), -1)
    return jax.vjp(functools.partial(times_root, objective, z, chunk), v)[1](v)[0]


def rows_of_chunk(objective: Objective, params: PyTree, axes: Coordinates, chunk: Chunk) -> Array:
    """A, as (instances times outputs, weights)."""
    model, ones = model_of(objective), jnp.ones_like(chunk.weight)
    if plain_loss(objective).is_squares:  # R is a number, which the backward pass takes along for nothing.
        classes = jax.vmap(lambda y, one: class_weight(objective, y, one.dtype))(chunk.y, ones)
        rows = jacobian(model, params, axes, chunk.x, chunk.keys, jnp.sqrt(2 * classes * chunk.weight))
    else:
        z = model.scores(model.prepare(params), chunk.x, chunk.keys)
        columns = jacobian(model, params, axes, chunk.x, chunk.keys, ones)
        rows = jax.vmap(functools.partial(times_root_transposed, objective, z, chunk), 2, 2)(columns)
    return rows.reshape(-1, rows.shape[-1])
