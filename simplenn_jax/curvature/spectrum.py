"""The extreme eigenvalues of the Gauss-Newton matrix or the Hessian, and its trace, from products alone.

The method is block Lanczos with thick restarts. With one starting vector, as in plain Lanczos, a repeated
eigenvalue would be found only once, and a network's are often repeated once per output.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simplenn_jax.base.compiling import call
from simplenn_jax.base.errors import InputError, check_choice, check_int, warn
from simplenn_jax.base.sizes import format_size, host_free
from simplenn_jax.base.trees import PyTree, by_path, dtype_of, replaced
from simplenn_jax.curvature.footprint import footprint
from simplenn_jax.curvature.products import build, hessian_times, multiply
from simplenn_jax.models.sites import anatomy
from simplenn_jax.objective.api import placed
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.objective import Objective, model_of

_BLOCKS, _MOST_ROUNDS, _PROBES = 6, 300, 48
# A product keeps no more than this between its uses, however much data there is.
_KEPT_BYTES = 2**27
_BUILDERS = {
    form: functools.partial(build, key=None, form=form) for form in ("stored", "linearised", "recomputed")
}

# How much each end of the spectrum wants a value.
ENDS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "both": np.abs,
    "top": np.positive,
    "bottom": np.negative,
}

# It maps the rows of a matrix.
Operator = Callable[[np.ndarray], np.ndarray]


class Spectrum(NamedTuple):
    values: Array  # The largest first.
    vectors: PyTree  # Shaped like `params`, with a leading axis over the values. Each has norm 1.
    trace: float  # An estimate, unless the model has very few weights.


def _extension(basis: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Orthonormal rows for what `rows` add to the span of `basis`."""
    for _ in range(2):  # The second pass removes what rounding has left.
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        rows = rows - (rows @ basis.T) @ basis
        _, sizes, rows = np.linalg.svd(rows, full_matrices=False)
        rows = rows[sizes > 100 * np.finfo(rows.dtype).eps]
    return rows


def leading(
    times: Operator, start: np.ndarray, k: int, tolerance: float, end: str = "top"
) -> tuple[np.ndarray, np.ndarray, bool]:
    """All Ritz values, the nearest to `end` first, their vectors, and whether the first `k` have settled."""
    basis = _extension(start[:0], start)
    values, products = np.zeros(0), times(basis)
    for _ in range(_MOST_ROUNDS):
        small = (basis @ products.T).astype(float)
        values, turn = np.linalg.eigh((small + small.T) / 2)
        keep = len(basis) if len(basis) < _BLOCKS * len(start) else 3 * len(start)
        floor = 100 * np.finfo(basis.dtype).eps * np.abs(values).max()
        order = np.argsort(ENDS[end](values), kind="stable")[::-1][:keep]
        values, turn = values[order], turn.T[order].astype(basis.dtype)
        basis, products = turn @ basis, turn @ products
        residuals = (
            products[: len(start)] - values[: len(start), None].astype(basis.dtype) * basis[: len(start)]
        )
        open_ = np.linalg.norm(residuals, axis=1) > np.maximum(
            tolerance * np.abs(values[: len(start)]), floor
        )
        if not open_[:k].any() or not len(new := _extension(basis, residuals[open_])):
            return values, basis, True
        basis, products = np.concatenate([basis, new]), np.concatenate([products, times(new)])
    return values, basis[: len(values)], False


def _trace(
    times: Operator, values: np.ndarray, basis: np.ndarray, random: np.random.RandomState, probes: int
) -> float:
    """Exact on the span of `basis`, and by Hutchinson's estimate outside it."""
    size = basis.shape[1]
    exact, total = size <= 4 * probes, 0.0
    for number in range(size if exact else probes):
        probe = (np.arange(size) == number if exact else random.choice([-1, 1], size)).astype(basis.dtype)
        probe -= (basis @ probe) @ basis
        total += float(times(probe[None])[0] @ probe)
    return float(values.sum()) + total / (1 if exact else probes)


def _product(objective: Objective, params: PyTree, data: Examples, of: str) -> Callable[[PyTree], PyTree]:
    if of == "hessian":
        return functools.partial(call, hessian_times, objective, params, data)
    costs, count = footprint(model_of(objective), params, data.instance), len(data.ids)
    stores = not costs.outside_sites and costs.outputs <= 32 and count * costs.stored <= _KEPT_BYTES
    form = "stored" if stores else "linearised" if count * costs.residuals <= _KEPT_BYTES else "recomputed"
    return functools.partial(call, multiply, call(_BUILDERS[form], objective, params, data))


def spectrum_over(
    objective: Objective,
    params: PyTree,
    data: Examples,
    k: int,
    key: Array,
    tolerance: float,
    probes: int = _PROBES,
    of: str = "gauss-newton",
    end: str = "both",
) -> Spectrum:
    model, leaves, dtype = model_of(objective), by_path(params), dtype_of(params)
    paths = [path for path in leaves if path in anatomy(model, params, data.instance).roles]
    ends = np.cumsum([leaves[path].size for path in paths])
    check_int("k", k, most=(size := int(ends[-1])))
    width = min(k + 2, size)
    if (need := 4 * (_BLOCKS + 1) * width * size * dtype.itemsize) > host_free():
        raise InputError(f"{k} eigenvectors of {size} weights need {format_size(need)} of memory; lower k")
    product = _product(objective, params, data, of)
    zeros = jax.tree.map(np.zeros_like, params)

    def tree(row: np.ndarray) -> PyTree:
        parts = zip(paths, np.split(row, ends[:-1]), strict=True)
        return replaced(zeros, {path: part.reshape(leaves[path].shape) for path, part in parts})

    def times(rows: np.ndarray) -> np.ndarray:
        found = (by_path(product(tree(row))) for row in rows)
        products = np.stack([np.concatenate([np.ravel(each[path]) for path in paths]) for each in found])
        if not np.isfinite(products).all():
            raise InputError("the curvature is not finite; check the weights and the data")
        return products

    random = np.random.RandomState(np.asarray(jax.random.bits(key, (4,), jnp.uint32)))
    values, basis, converged = leading(
        times, random.normal(size=(width, size)).astype(dtype), k, tolerance, end
    )
    if not converged:
        warn(f"the eigenvalues had not settled after {_MOST_ROUNDS} rounds, and may be too near 0")
    order = np.argsort(-values[:k], kind="stable")
    vectors = jax.tree.map(lambda *rows: jnp.stack(rows), *map(tree, basis[order]))
    found = values[order] if of == "hessian" else values[order].clip(0)
    return Spectrum(jnp.asarray(found, dtype), vectors, _trace(times, values, basis, random, probes))


def spectrum(
    objective: Objective,
    params: PyTree,
    x: PyTree,
    y: PyTree = None,
    k: int = 10,
    *,
    key: Array,
    of: str = "gauss-newton",
    end: str = "both",
    weights: Any = None,
) -> Spectrum:
    """`k` extreme eigenvalues, the largest first, with their vectors, and the trace, without the regulariser.

    Values repeat by their multiplicity. The model runs as in prediction, and `key` only draws probes.

    Args:
        of: "gauss-newton" for the matrix of `gauss_newton`, or "hessian" for the mean loss's true Hessian.
        end: "both" takes the values of the largest magnitude, "top" the highest, and "bottom" the lowest.
    """
    check_choice("matrix", of, ("gauss-newton", "hessian"))
    check_choice("end", end, ENDS)
    objective, params, data = placed(objective, params, x, y, weights)
    tolerance = math.sqrt(jnp.finfo(dtype_of(params)).eps) * 4
    return spectrum_over(objective, params, data, k, key, tolerance, of=of, end=end)
