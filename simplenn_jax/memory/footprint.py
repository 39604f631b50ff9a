"""What one instance costs a model, read from abstract traces: nothing is compiled or allocated."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp

from simplenn_jax.network.layer import PyTree
from simplenn_jax.network.network import Network
from simplenn_jax.objective.factors import side_blocks
from simplenn_jax.objective.objective import Objective, dtype_of, outputs, prepared_weights
from simplenn_jax.objective.sites import by_site, find_sites
from simplenn_jax.objective.stored import keeps_own_jacobian


class Footprint(NamedTuple):
    """Bytes, except for the three counts at the end.

    Attributes:
        params: One copy of the weights.
        prepared: One copy in the form that the fast convolutions take.
        factors: One copy of the Kronecker factors.
        residuals: What a linearisation keeps for one instance.
        stored: What the stored Jacobian keeps for one instance.
        largest: The largest array that one instance passes through.
        operations: The size of the traced linearisation, which the compiler's memory follows.
        matrices: The weights with two axes or more.
    """

    params: int
    prepared: int
    factors: int
    residuals: int
    stored: int
    largest: int
    operations: int
    matrices: int
    outputs: int


def _bytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _equations(jaxpr: Any) -> Iterator[Any]:
    yield from jaxpr.eqns
    for equation in jaxpr.eqns:
        if forward := equation.params.get("forward"):  # A `linear_map`
            yield from _equations(jax.make_jaxpr(forward)(equation.invars[0].aval).jaxpr)
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from _equations(inner)


def _curvature_bytes(net: Network, params: PyTree, size: int) -> tuple[int, int]:
    """Of the factors, and of one instance's stored Jacobian."""
    factors, stored = 0, net.outputs * size
    for site, weights in zip(find_sites(net, params), by_site(params), strict=True):
        sides = (weights.kernel.size // weights.bias.size + 1, weights.bias.size)
        factors += size * sum(blocks * width**2 for blocks, width in map(side_blocks, sides))
        if keeps_own_jacobian(site, weights):
            stored += net.outputs * _bytes(weights)
        else:
            stored += (
                math.prod(site.output_shape) * (net.outputs * size + 1) + math.prod(site.input_shape) * size
            )
    return factors, stored


@functools.lru_cache(maxsize=32)
def _footprint(model: Any, tree: Any, leaves: tuple[Any, ...], instance: jax.ShapeDtypeStruct) -> Footprint:
    objective, params = Objective(model), jax.tree.unflatten(tree, leaves)
    prepared = jax.eval_shape(lambda p: prepared_weights(objective, p), params)

    def linearise(prepared: PyTree, x: Any) -> Any:
        keys = jax.random.split(jax.random.key(0), 1)
        z, push = jax.linearize(lambda p: outputs(objective, p, x, keys), prepared)
        weights = set(map(id, jax.tree.leaves(prepared)))
        return z, [leaf for leaf in jax.tree.leaves(push) if id(leaf) not in weights]

    traced, (z, residuals) = jax.make_jaxpr(linearise, return_shape=True)(prepared, instance)
    equations = list(_equations(traced.jaxpr))
    # Arrays as large as a weight are most likely that weight reshaped, which costs an instance nothing.
    weights = {leaf.size for leaf in jax.tree.leaves(prepared)}
    arrays = [var.aval for equation in equations for var in equation.outvars if hasattr(var.aval, "shape")]
    largest = max((a.size for a in arrays if a.size not in weights), default=1) * z.dtype.itemsize
    factors, stored = _bytes(params), z.size * _bytes(params)
    if isinstance(model, Network):
        factors, stored = _curvature_bytes(model, params, z.dtype.itemsize)
    sizes = _bytes(params), _bytes(prepared), factors, _bytes(residuals), stored, largest
    return Footprint(*sizes, len(equations), sum(leaf.ndim > 1 for leaf in leaves), z.size)


def footprint(objective: Objective, params: PyTree, shape: tuple[int, ...], dtype: Any) -> Footprint:
    """For inputs of `shape` and `dtype`. `params` may be abstract."""
    leaves, tree = jax.tree.flatten(params)
    if isinstance(objective.model, Network) or jnp.issubdtype(dtype, jnp.floating):
        dtype = dtype_of(params)
    instance = jax.ShapeDtypeStruct((1, *shape), jax.dtypes.canonicalize_dtype(dtype))
    return _footprint(
        objective.model, tree, tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in leaves), instance
    )
