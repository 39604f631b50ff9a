"""What one instance costs a model, read from abstract traces: nothing is compiled or allocated."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.extend.core

from simplenn_jax.base.backend import Backend, current_backend
from simplenn_jax.base.trees import PyTree, by_path, bytes_of, count, dtype_of, paths_among, shapes_of
from simplenn_jax.curvature.factors import block_of, side_blocks
from simplenn_jax.curvature.stored import is_kept_by_weights
from simplenn_jax.kernels.linear import equations
from simplenn_jax.models.protocol import Predictor
from simplenn_jax.models.sites import anatomy


class Footprint(NamedTuple):
    """Bytes, except for the counts from `operations` on.

    Attributes:
        params: One copy of the weights.
        prepared: One copy in the form that the fast convolutions take.
        factors: One copy of the Kronecker factors.
        residuals: What a linearisation keeps for one instance.
        stored: What the stored Jacobian keeps for one instance.
        passing: What one instance needs beside its residuals, while it passes through.
        operations: The size of the traced linearisation, which the compiler's memory follows.
        matrices: The weights with two axes or more, apart from those that our compiled kernels multiply.
        outputs: The model's outputs for one instance.
        outside_sites: The weights that no site accounts for.
        group: The instances that share statistics.
        weights: All of them, without the model's state.
        arrays: The leaves that hold those.
    """

    params: int
    prepared: int
    factors: int
    residuals: int
    stored: int
    passing: int
    operations: int
    matrices: int
    outputs: int
    outside_sites: int
    group: int
    weights: int
    arrays: int


def _curvature(model: Predictor, params: PyTree, instance: Any, outputs: int) -> tuple[int, int, int]:
    """Bytes of the factors and of one instance's stored Jacobian, and the weights outside any site."""
    (sites, others, *_), leaves = anatomy(model, params, instance), by_path(params)
    outside, size = count([leaves[path] for path in others]), dtype_of(params).itemsize
    factors, stored = outside * size, outputs * (1 + outside) * size
    for site in sites:
        weights = site.weights(leaves)
        if block := block_of(site, leaves):
            width = block.layout.fan_out
            factors += size * sum(
                n * side**2 for n, side in map(side_blocks, (count(weights) // width, width))
            )
        else:
            factors += bytes_of(weights)
        if is_kept_by_weights(site, weights):
            stored += outputs * bytes_of(weights)
        else:
            stored += math.prod(site.output_shape) * (outputs * size + 1) + math.prod(site.input_shape) * size
    return factors, stored, outside


@functools.lru_cache(maxsize=32)
def _footprint(model: Predictor, tree: Any, leaves: tuple[Any, ...], _: Backend) -> Footprint:
    params, instance = jax.tree.unflatten(tree, leaves)
    prepared, n = jax.eval_shape(model.prepare, params), model.group

    def linearise(prepared: PyTree, x: Any) -> Any:
        keys = jax.random.split(jax.random.key(0), n)
        z, push = jax.linearize(lambda p: model.scores(p, x, keys), prepared)
        return z, jax.tree.leaves(push)

    batch = model.batch_like(params, instance, n)
    traced, (z, kept) = jax.make_jaxpr(linearise, return_shape=True)(prepared, batch)
    sources = paths_among(traced.jaxpr.outvars[1:], traced, prepared)
    residuals = [leaf for leaf, path in zip(kept, sources, strict=True) if not path]
    operations = list(equations(traced.jaxpr))
    # Arrays as large as a weight are most likely that weight reshaped, which costs an instance nothing.
    weights = {leaf.size for leaf in jax.tree.leaves(prepared)}
    arrays = [var.aval for equation in operations for var in equation.outvars if hasattr(var.aval, "shape")]
    largest = max((a.size for a in arrays if a.size not in weights), default=1) * z.dtype.itemsize
    factors, stored, outside = _curvature(model, params, instance, z.size // n)
    compiled = sum(each.primitive.name in ("compiled_outputs", "compiled_largest") for each in operations)
    # XLA's forms hold two of their largest arrays at once, where a compiled kernel's result is a residual.
    passing = (1 if compiled else 2) * largest // n
    sizes = bytes_of(params), bytes_of(prepared), factors, bytes_of(residuals) // n, stored, passing
    matrices = max(sum(leaf.ndim > 1 for leaf in jax.tree.leaves(params)) - compiled, 0)
    trained = [by_path(params)[path] for path in anatomy(model, params, instance).roles]
    return Footprint(*sizes, len(operations), matrices, z.size // n, outside, n, count(trained), len(trained))


def footprint(model: Predictor, params: PyTree, instance: PyTree) -> Footprint:
    """For inputs like `instance`. `params` may be abstract."""
    leaves, tree = jax.tree.flatten(shapes_of((params, instance)))
    return _footprint(model, tree, tuple(leaves), current_backend())
