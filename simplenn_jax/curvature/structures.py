"""The ways in which the Laplace approximation holds G, and through it the posterior's covariance.

Each gives a linear map F of a weight vector, with F'F = (scale G + shift I)^-1. Variances are then sums of
squares, which rounding cannot make negative, and F' turns white noise into samples.
"""

import dataclasses
import functools
import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array, lax

from simplenn_jax.base.compiling import call
from simplenn_jax.base.errors import InputError
from simplenn_jax.base.instances import batch_of
from simplenn_jax.base.sizes import format_size, host_free
from simplenn_jax.base.trees import PyTree, by_path, count, dtype_of
from simplenn_jax.curvature import dense, factors
from simplenn_jax.curvature.jacobian import Coordinates, rows_of_chunk
from simplenn_jax.models.sites import anatomy
from simplenn_jax.objective.chunks import Chunk
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.objective import Objective, model_of

# The factors keep whole sides up to this width. They take a backward pass per output, and not one random
# probe, for one layer or while that makes no more than so many passes.
_WIDEST, _EXACT_PASSES = 4200, 2**14
# The exact matrix fits by default up to this side and these operations, each some minutes on two cores.
_MOST_SIDE, _MOST_OPERATIONS = 8192, 1e13
# Its eigendecomposition holds so many copies of it, in float64.
_COPIES = 5
_NOT_FINITE = "the loss or the curvature is not finite; check the weights and the data"


class Structure(Protocol):
    """A pytree."""

    @property
    def eigenvalues(self) -> Array:
        """Of G. Those that it leaves out are zero."""
        ...

    def whitened(self, params: PyTree, rows: Array, scale: Array, shift: Array) -> Array:
        """F of each row."""
        ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AmongWeights:
    eigenvalues: Array
    vectors: Array

    def whitened(self, params: PyTree, rows: Array, scale: Array, shift: Array) -> Array:
        return rows @ self.vectors * lax.rsqrt(scale * self.eigenvalues + shift)[None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AmongResiduals:
    """With G = A'A, a row j has the variance min |j - A'a|^2 / shift + |a|^2 / scale, over all a."""

    eigenvalues: Array  # Of A A'.
    vectors: Array
    objective: Objective
    axes: Coordinates
    chunks: Chunk  # All of them, stacked. Their rows are computed again for each use.
    count: Array

    def whitened(self, params: PyTree, rows: Array, scale: Array, shift: Array) -> Array:
        def part(chunk: Chunk) -> Array:
            return rows_of_chunk(self.objective, params, self.axes, chunk) * lax.rsqrt(self.count)

        @jax.checkpoint
        def explained(shares: Array, chunk: Chunk) -> Array:
            return shares.T @ part(chunk)

        overlaps = lax.map(jax.checkpoint(lambda chunk: part(chunk) @ rows.T), self.chunks)
        turned = self.vectors.T @ overlaps.reshape(-1, len(rows))
        shares = self.vectors @ (turned / (self.eigenvalues + shift / scale)[:, None])
        stacked = shares.reshape(overlaps.shape), self.chunks
        rest, _ = lax.scan(lambda rest, pair: (rest - explained(*pair), None), rows, stacked)
        return jnp.concatenate([rest * lax.rsqrt(shift), shares.T * lax.rsqrt(scale)], 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Kronecker:
    decomposed: factors.Factors
    axes: Coordinates

    @property
    def eigenvalues(self) -> Array:
        return jnp.concatenate([factors.eigenvalues(each).ravel() for each in self.decomposed.values()])

    def whitened(self, params: PyTree, rows: Array, scale: Array, shift: Array) -> Array:
        def one(row: Array) -> Array:
            leaves = by_path(self.axes.into(params, row))
            return factors.whitened(
                self.decomposed, {path: leaves[path] for path in self.axes.paths}, scale, shift
            )

        return jax.vmap(one)(rows)


def outputs_of(objective: Objective, params: PyTree, data: Examples) -> int:
    return math.prod(model_of(objective).output_shape(params, batch_of(data.instance, 1)))


def _sizes(objective: Objective, params: PyTree, axes: Coordinates, data: Examples) -> tuple[int, int]:
    """The outputs of an instance, and the weights."""
    return outputs_of(objective, params, data), count([by_path(params)[path] for path in axes.paths])


def _exact_bytes(outputs: int, weights: int, instances: int, devices: int) -> int:
    side = min(weights, outputs * instances)
    return 8 * ((_COPIES + 2 * devices) * side**2 + 4 * devices * outputs * weights)


def exact_fits(objective: Objective, params: PyTree, axes: Coordinates, data: Examples) -> bool:
    outputs, weights = _sizes(objective, params, axes, data)
    small, large = sorted((weights, outputs * data.total))
    need = _exact_bytes(outputs, weights, data.total, data.execution.mesh.size)
    return small <= _MOST_SIDE and small**2 * large <= _MOST_OPERATIONS and need <= host_free()


def _eigen(matrix: Array) -> tuple[Array, Array]:
    """In float64, from the upper triangle."""
    if not np.isfinite(upper := np.triu(np.asarray(matrix, float))).all():
        raise InputError(_NOT_FINITE)
    values, vectors = scipy.linalg.eigh(upper, lower=False, overwrite_a=True, driver="evd")
    return jnp.asarray(values.clip(0), matrix.dtype), jnp.asarray(vectors, matrix.dtype)


def exact(objective: Objective, params: PyTree, axes: Coordinates, data: Examples) -> Structure:
    """By the smaller of the two matrices."""
    outputs, weights = _sizes(objective, params, axes, data)
    if (need := _exact_bytes(outputs, weights, data.total, data.execution.mesh.size)) > host_free():
        raise InputError(
            f"the exact matrix for {weights} weights and {outputs * data.total} outputs needs "
            f'{format_size(need)} of memory; give structure="kronecker"'
        )
    data = dense.in_even_chunks(objective, data, None, outputs, weights)
    if weights <= outputs * data.total:
        return AmongWeights(*_eigen(call(dense.between_weights, objective, params, axes, data, None)[0]))
    ones = jnp.ones(weights, dtype_of(params))
    matrix, _ = call(dense.between_residuals, objective, params, axes, data, None, ones)
    chunks = jax.device_get(call(dense.loaded_chunks, objective, params, data, None))
    return AmongResiduals(*_eigen(matrix), objective, axes, chunks, jnp.asarray(data.total, ones.dtype))


def _decomposed(exact: bool, objective: Objective, params: PyTree, data: Examples, key: Array) -> Any:
    found = factors.estimate(objective, params, data, key, None, exact=exact, widest=_WIDEST)
    return factors.decompose(data.execution.mesh, found)


_DECOMPOSED = {exact: functools.partial(_decomposed, exact) for exact in (False, True)}


def kronecker(
    objective: Objective, params: PyTree, axes: Coordinates, data: Examples, key: Array
) -> Structure:
    has_one_layer = len(anatomy(model_of(objective), params, data.instance).sites) <= 1
    is_exact = has_one_layer or outputs_of(objective, params, data) * data.total <= _EXACT_PASSES
    decomposed = jax.device_get(call(_DECOMPOSED[is_exact], objective, params, data, key))
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(decomposed)):
        raise InputError(_NOT_FINITE)
    return Kronecker(jax.tree.map(jnp.asarray, decomposed), axes)
