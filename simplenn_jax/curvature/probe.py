"""Derivatives for each instance apart: by what leaves a site, or by weights."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.base.instances import rows_at
from simplenn_jax.base.trees import PyTree, by_path, dtype_of, replaced
from simplenn_jax.models.protocol import Linear, Predictor
from simplenn_jax.models.sites import Site
from simplenn_jax.objective.chunks import Chunk


class SiteInput(NamedTuple):
    """All that a site's linear map needs besides its weights."""

    x: Array
    winners: Array | None


@jax.custom_jvp
def _with_derivative_of(y: Array, zero: Array) -> Array:
    return y


_with_derivative_of.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))


def _own_weights(operation: Linear, weights: PyTree, given: SiteInput) -> Array:
    """The output if each instance had weights of its own."""

    def alone(weights: PyTree, x: Array, winners: Array | None) -> Array:
        batch = None if winners is None else winners[None]
        return operation.linear(operation.prepare(weights, x.shape), x[None], batch)[0][0]

    return jax.vmap(alone)(weights, jax.lax.stop_gradient(given.x), given.winners)


def probe(
    model: Predictor, prepared: PyTree, chunk: Chunk, sites: Sequence[Site], by_weights: Mapping[int, PyTree]
) -> tuple[Array, Callable[[Array], dict[int, Any]], dict[int, SiteInput]]:
    """The outputs z, a map from u to each instance's derivative of u.z, and the inputs, by site number.

    The derivative is by the site's output; or by its weights, where `by_weights` has their shapes.
    """

    def perturbed(zeros: dict[int, Any]) -> tuple[Array, dict[int, SiteInput]]:
        inputs, numbers = {}, itertools.count()

        def visit(name: str, operation: Linear, weights: PyTree, x: Array) -> Array:
            number, (y, winners) = next(numbers), operation.linear(weights, x, None)
            if number not in zeros:
                return y
            inputs[number] = SiteInput(x, winners)
            if number not in by_weights:
                return y + zeros[number]
            # Only the derivative of this term matters, so XLA drops its value.
            return _with_derivative_of(y, _own_weights(operation, zeros[number], inputs[number]))

        return model.scores(prepared, chunk.x, chunk.keys, visit), inputs

    dtype = dtype_of(prepared)
    shapes = {site.number: jax.ShapeDtypeStruct(site.output_shape, dtype) for site in sites} | {**by_weights}
    zeros = jax.tree.map(lambda leaf: jnp.zeros((len(chunk.ids), *leaf.shape), dtype), shapes)
    z, pull, inputs = jax.vjp(perturbed, zeros, has_aux=True)
    return z, lambda u: pull(u)[0], inputs


def by_instance(model: Predictor, params: PyTree, paths: Sequence[str], chunk: Chunk, u: Array) -> PyTree:
    """For u of shape (n, k, *outputs), each derivative of u.z by the weights at `paths`, as (n, k, ...)."""
    leaves = by_path(params)

    def one(x: PyTree, key: Array | None, u: Array) -> PyTree:
        def outputs(weights: dict[str, Array]) -> Array:
            keys = None if key is None else key[None]
            return model.scores(model.prepare(replaced(params, weights)), rows_at(x, None), keys)[0]

        return jax.vmap(jax.vjp(outputs, {path: leaves[path] for path in paths})[1])(u)[0]

    # Alone, an instance has no group, so a model with groups runs on its running statistics.
    return jax.vmap(one)(chunk.x, chunk.keys if model.group == 1 else None, u) if paths else {}
