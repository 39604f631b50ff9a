"""A network's weighted layers, opened up: what enters each, and the derivative by what leaves it."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.network.layer import Pass, PyTree, WeightedLayer, Weights
from simplenn_jax.network.network import Network, prepare, scores


class Site(NamedTuple):
    """One weighted layer as it runs, after fusion. Shapes are of one instance."""

    layer: WeightedLayer
    scope: str
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]


class Seen(NamedTuple):
    """What a site got and chose in one pass."""

    x: Array
    winners: Array | None


def by_site(params: PyTree) -> list[Weights]:
    leaves = jax.tree.leaves(params)
    return [Weights(*pair) for pair in zip(leaves[::2], leaves[1::2], strict=True)]


def like(params: PyTree, weights: list[Weights]) -> PyTree:
    """The inverse of `by_site`."""
    return jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(weights))


@jax.custom_jvp
def _with_derivative_of(y: Array, zero: Array) -> Array:
    return y


_with_derivative_of.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))


class _Probe(Pass):
    """Adds a zero `tap` to each site's output, or to the weights of each instance at sites in `own`."""

    def __init__(self, keys: Array | None, taps: list[Any] | None, own: Collection[int] = ()) -> None:
        super().__init__(keys)
        self._taps, self._own = taps, own
        self.sites: list[Site] = []
        self.seen: list[Seen] = []

    def visit(self, layer: WeightedLayer, weights: Weights, x: Array) -> Array:
        number = len(self.sites)
        y, winners = layer.linear(weights, x, None)
        self.sites.append(Site(layer, self.scope, x.shape[1:], y.shape[1:]))
        self.seen.append(Seen(x, winners))
        if self._taps is None:
            return y
        if number not in self._own:
            return y + self._taps[number]

        def alone(weights: Weights, x: Array, winners: Array | None) -> Array:
            batch = None if winners is None else winners[None]
            return layer.linear(layer.prepare(weights, x.shape), x[None], batch)[0][0]

        # The tap is zero, so only the derivative of this term matters, and XLA drops its value.
        return _with_derivative_of(y, jax.vmap(alone)(self._taps[number], jax.lax.stop_gradient(x), winners))


def find_sites(net: Network, params: PyTree) -> list[Site]:
    probe = _Probe(None, None)
    images = jax.ShapeDtypeStruct((1, *net.input_shape), jax.tree.leaves(params)[0].dtype)
    jax.eval_shape(lambda p, x: scores(net, prepare(net, p), x, probe), params, images)
    return probe.sites


def probe(
    net: Network, prepared: PyTree, x: Array, keys: Array | None, taps: list[Any], own: Collection[int] = ()
) -> tuple[Array, Callable[[Array], list[Any]], list[Seen]]:
    """The outputs z, a map from u to the derivative of u.z by each tap, and what each site saw.

    `taps` are shaped like one instance's site outputs, or like the site's weights for sites in `own`.
    """

    def run(taps: list[Any]) -> tuple[Array, list[Seen]]:
        tapped = _Probe(keys, taps, own)
        return scores(net, prepared, x, tapped), tapped.seen

    zeros = jax.tree.map(lambda tap: jnp.zeros((len(x), *tap.shape), x.dtype), taps)
    z, pull, seen = jax.vjp(run, zeros, has_aux=True)
    return z, lambda u: pull(u)[0], seen


def output_taps(sites: list[Site]) -> list[Any]:
    return [jax.ShapeDtypeStruct(site.output_shape, jnp.float32) for site in sites]
