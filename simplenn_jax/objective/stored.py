"""The stored Jacobian: derivatives of every output, computed once and reused by each product.

For each weighted layer we keep the derivative by the layer's output, at pooled resolution, and a
product needs two multiplications a layer in place of four. Where a layer has fewer weights than
outputs (a first convolution does), the derivative by the weights is smaller, and needs none.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.network.layer import PyTree, Weights
from simplenn_jax.network.network import Network
from simplenn_jax.objective.chunks import Chunk
from simplenn_jax.objective.objective import Objective, outputs
from simplenn_jax.objective.sites import Seen, Site, by_site, find_sites, output_taps, probe


class Block(NamedTuple):
    """Derivatives, each (n, outputs, size), by a site's output if it has `seen`, or else by weights."""

    jacobian: PyTree
    seen: Seen | None


def keeps_own_jacobian(site: Site, weights: Weights) -> bool:
    return weights.kernel.size + weights.bias.size < math.prod(site.output_shape)


def _contract(jacobian: PyTree, v: PyTree, pattern: str) -> Array:
    terms: list[Array] = jax.tree.leaves(
        jax.tree.map(lambda j, leaf: jnp.einsum(pattern, j, leaf), jacobian, v)
    )
    return sum(terms[1:], terms[0])


class StoredJacobian:
    """Builds and applies the blocks. A model that is not a `Network` is one block, by all its weights."""

    def __init__(self, objective: Objective, params: PyTree) -> None:
        self._objective = objective
        net = objective.model
        self._sites = find_sites(net, params) if isinstance(net, Network) else []
        self._shapes = self._split(jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), params))
        self._own = {0} if not self._sites else set()
        for number, site in enumerate(self._sites):
            if keeps_own_jacobian(site, self._shapes[number]):
                self._own.add(number)

    def _split(self, params: PyTree) -> list[Any]:
        return by_site(params) if self._sites else [params]

    def prepare(self, v: PyTree) -> list[Any]:
        """A vector in the form that `jv` takes and `jtv` gives; linear."""
        parts = self._split(v)
        for number, site in enumerate(self._sites):
            if number not in self._own:
                parts[number] = site.layer.prepare(parts[number], site.input_shape)
        return parts

    def build(self, prepared: PyTree, chunk: Chunk) -> tuple[Array, list[Block]]:
        """The outputs and the blocks of one chunk."""
        net, n = self._objective.model, len(chunk.x)
        if not isinstance(net, Network):
            jacobian = jax.vmap(jax.jacrev(lambda p, x: net(p, x[None]).ravel()), (None, 0))(
                prepared, chunk.x
            )
            flat = jax.tree.map(lambda j: j.reshape(*j.shape[:2], -1), jacobian)
            return outputs(self._objective, prepared, chunk.x), [Block(flat, None)]
        taps = [self._shapes[i] if i in self._own else tap for i, tap in enumerate(output_taps(self._sites))]
        z, pull, seen = probe(net, prepared, chunk.x, chunk.keys, taps, self._own)
        # One output at a time keeps the backward pass as small as the chunk, and so in cache.
        with jax.named_scope("JTv"):
            rows = lax.map(lambda u: pull(jnp.broadcast_to(u, z.shape)), jnp.eye(net.outputs, dtype=z.dtype))
        rows = jax.tree.map(lambda j: j.reshape(net.outputs, n, -1).swapaxes(0, 1), rows)
        return z, [Block(row, None if i in self._own else seen[i]) for i, row in enumerate(rows)]

    def _along(self, number: int, v: Weights, seen: Seen) -> Array:
        return self._sites[number].layer.linear(v, *seen)[0].reshape(len(seen.x), -1)

    def _scope(self, number: int) -> Any:
        return jax.named_scope(self._sites[number].scope if self._sites else "layer:model")

    def jv(self, blocks: list[Block], v: list[Any]) -> Array:
        """J v, as (n, outputs)."""
        terms = []
        for number, (jacobian, seen) in enumerate(blocks):
            with self._scope(number):
                if seen is None:
                    terms.append(_contract(jacobian, jax.tree.map(jnp.ravel, v[number]), "nkp,p->nk"))
                else:
                    terms.append(_contract(jacobian, self._along(number, v[number], seen), "nkp,np->nk"))
        return sum(terms[1:], terms[0])

    def jtv(self, blocks: list[Block], u: Array, v: list[Any]) -> list[Any]:
        """J' u, shaped like `v`."""

        def one(number: int, jacobian: PyTree, seen: Seen | None) -> Any:
            with self._scope(number):
                if seen is None:
                    return jax.tree.map(
                        lambda j, leaf: jnp.einsum("nk,nkp->p", u, j).reshape(leaf.shape), jacobian, v[number]
                    )
                pull = jax.vjp(lambda w: self._along(number, w, seen), v[number])[1]
                return pull(jnp.einsum("nk,nkp->np", u, jacobian))[0]

        return [one(number, *block) for number, block in enumerate(blocks)]
