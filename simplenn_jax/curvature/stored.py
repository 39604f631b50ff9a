"""The stored Jacobian: derivatives of every output, computed once and reused by each product.

For each site we keep the derivative by its output, at pooled resolution, and a product needs two
multiplications per layer in place of four. Where a site has fewer weights than outputs (a first
convolution does), the derivative by the weights is smaller, and needs none. Weights outside any site
are kept in that way too.
"""

import functools
import math
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.base.trees import PyTree, by_path, count, shapes_of
from simplenn_jax.curvature.probe import SiteInput, by_instance, probe
from simplenn_jax.kernels.vectors import stack_times
from simplenn_jax.models.sites import Site, anatomy
from simplenn_jax.objective.chunks import Chunk
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.objective import Objective, model_of


class Block(NamedTuple):
    jacobian: PyTree  # Each leaf is (outputs, n, size).
    given: SiteInput | None  # None if the derivatives are by weights, and not by a site's output.


def is_kept_by_weights(site: Site, weights: PyTree) -> bool:
    return count(weights) < math.prod(site.output_shape)


def _as_one_instance(jacobians: Array) -> Array:
    """For the derivatives by weights, which all instances share."""
    chunks, outputs, n, size = jacobians.shape
    return jacobians.reshape(chunks, outputs * n, 1, size)


def _times_weights(jacobians: Array, v: Array, chunk: Chunk) -> Array:
    products = stack_times(_as_one_instance(jacobians), chunk.number, v.reshape(1, -1))
    return products.reshape(jacobians.shape[1:3]).T


def _by_weights(jacobians: Array, like: Array, chunk: Chunk, u: Array) -> Array:
    combined = stack_times(_as_one_instance(jacobians), chunk.number, u.T.reshape(1, -1), turned=True)
    return combined.reshape(like.shape)


class StoredJacobian:
    """Builds and applies the blocks: one per site, and a last one for all other weights."""

    def __init__(self, objective: Objective, params: PyTree, data: Examples) -> None:
        self._model, shapes = model_of(objective), by_path(shapes_of(params))
        self._sites, self._others, *_ = anatomy(self._model, params, data.instance)
        self._by_weights = {
            site.number: site.weights(shapes)
            for site in self._sites
            if is_kept_by_weights(site, site.weights(shapes))
        }
        self._names = [*(site.name for site in self._sites), "layer:model"]

    def prepare(self, v: PyTree) -> list[PyTree]:
        """A vector in the form that `jv` takes and `jtv` gives; linear."""
        leaves = by_path(v)

        def part(site: Site) -> PyTree:
            weights = site.weights(leaves)
            return (
                weights
                if site.number in self._by_weights
                else site.operation.prepare(weights, site.input_shape)
            )

        return [*map(part, self._sites), {path: leaves[path] for path in self._others}]

    def build(self, params: PyTree, prepared: PyTree, chunk: Chunk) -> tuple[Array, list[Block]]:
        """The outputs and the blocks of one chunk."""
        z, pull, inputs = probe(self._model, prepared, chunk, self._sites, self._by_weights)
        n, outputs = len(z), z[0].size
        units = jnp.eye(outputs, dtype=z.dtype).reshape(outputs, *z.shape[1:])
        # One output at a time keeps the backward pass as small as the chunk, and so in cache.
        with jax.named_scope("JTv"):
            rows = lax.map(lambda u: pull(jnp.broadcast_to(u, z.shape)), units)
            others = by_instance(
                self._model, params, self._others, chunk, jnp.broadcast_to(units, (n, *units.shape))
            )
        rows = jax.tree.map(lambda j: j.reshape(outputs, n, -1), rows)
        numbers = [site.number for site in self._sites]
        blocks = [Block(rows[i], None if i in self._by_weights else inputs[i]) for i in numbers]
        return z, [
            *blocks,
            Block(jax.tree.map(lambda j: j.reshape(n, outputs, -1).swapaxes(0, 1), others), None),
        ]

    def _along(self, place: int, v: PyTree, given: SiteInput) -> Array:
        return self._sites[place].operation.linear(v, *given)[0].reshape(len(given.x), -1)

    def jv(self, blocks: list[Block], chunk: Chunk, v: list[PyTree]) -> Any:
        """J v, as (n, outputs). The blocks are those of all chunks, so that the large ones need no copy."""

        def one(place: int, jacobian: PyTree, given: SiteInput | None) -> Any:
            with jax.named_scope(self._names[place]):
                if given is None:
                    return sum(
                        jax.tree.leaves(
                            jax.tree.map(functools.partial(_times_weights, chunk=chunk), jacobian, v[place])
                        )
                    )
                return stack_times(jacobian, chunk.number, self._along(place, v[place], chunk.own(given)))

        return sum(one(place, *block) for place, block in enumerate(blocks))

    def jtv(self, blocks: list[Block], chunk: Chunk, u: Array, v: list[PyTree]) -> list[PyTree]:
        """J' u for u of shape (n, outputs), shaped like `v`."""
        chex.assert_rank(u, 2)

        def one(place: int, jacobian: PyTree, given: SiteInput | None) -> PyTree:
            with jax.named_scope(self._names[place]):
                if given is None:
                    return jax.tree.map(functools.partial(_by_weights, chunk=chunk, u=u), jacobian, v[place])
                pull = jax.vjp(lambda w: self._along(place, w, chunk.own(given)), v[place])[1]
                return pull(stack_times(jacobian, chunk.number, u, turned=True))[0]

        return [one(place, *block) for place, block in enumerate(blocks)]
