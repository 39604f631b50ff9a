"""A linear model on a network's features, solved exactly, and its outputs for instances that are left out.

It minimises |W - W0|^2 / (2 C) + the sum of w |x W - y|^2, so one step of Newton's method ends it. With the
curvature A = X'X + I / (2 C) and H = X A^-1 X', leaving a group out turns its residuals r into (I - H)^-1 r,
where H is the group's own block. One eigendecomposition gives that for every C.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.mapped import blocks, gathered
from simplenn_jax.data.groups import some_groups
from simplenn_jax.models.network.layer import Weights

# A head that training goes on from is first fitted to about this many instances.
SAMPLE = 256
_MOST_SIDE, _CHOOSING, _BLOCK = 8192, 4096, 1024
# The values of 1 / (2 C) to choose from, over the mean eigenvalue of X'X.
_DAMPINGS = np.logspace(2, -5, 29)


class Solution(NamedTuple):
    weights: Weights
    C: float
    left_out: np.ndarray  # Each instance's outputs from the head that the other groups give.


class _Problem(NamedTuple):
    features: np.ndarray
    values: np.ndarray
    roots: np.ndarray  # Of the weights w, as a column.
    start: np.ndarray  # W0, whose last row is the bias.

    def rows(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """X with a column of ones, and what W0 leaves of the targets. Both are weighted."""
        features = gathered(self.features, places).reshape(len(places), len(self.start) - 1)
        x = np.pad(features.astype(float), [(0, 0), (0, 1)], constant_values=1)
        return self.roots[places] * x, self.roots[places] * (self.values[places] - x @ self.start)


class _Spectrum(NamedTuple):
    eigenvalues: np.ndarray  # Of X'X.
    basis: np.ndarray
    pull: np.ndarray  # X'Y in that basis.


def _spectrum(problem: _Problem) -> _Spectrum:
    count, width = len(problem.features), len(problem.start)
    if count < width:
        x, y = problem.rows(np.arange(count))
        left, singular, right = np.linalg.svd(x, full_matrices=False)
        return _Spectrum(singular**2, right.T, singular[:, None] * (left.T @ y))
    gram, pull = np.zeros((width, width)), np.zeros(problem.start.shape)
    for part in blocks(problem.features):
        x, y = problem.rows(np.arange(count)[part])
        gram += x.T @ x
        pull += x.T @ y
    eigenvalues, basis = np.linalg.eigh(gram)
    return _Spectrum(eigenvalues.clip(0), basis, basis.T @ pull)


def _equal_groups(groups: np.ndarray, places: np.ndarray) -> Iterator[np.ndarray]:
    """`places` as arrays (groups, their size), a few at a time."""
    ordered = places[np.argsort(groups[places], kind="stable")]
    _, starts, sizes = np.unique(groups[ordered], return_index=True, return_counts=True)
    for size in np.unique(sizes):
        members = ordered[starts[sizes == size, None] + np.arange(size)]
        yield from np.array_split(members, min(math.ceil(members.size / _BLOCK), len(members)))


def _left_out_residuals(
    problem: _Problem, spectrum: _Spectrum, members: np.ndarray, dampings: np.ndarray
) -> Iterator[np.ndarray]:
    """For each damping, weighted, as (groups, their size, outputs)."""
    x, y = problem.rows(members.ravel())
    projected = x @ spectrum.basis
    size, rank = members.shape[1], len(spectrum.eigenvalues)
    for damping in dampings:
        scales = (spectrum.eigenvalues + damping) ** -0.5
        p = projected * scales
        r = (y - p @ (scales[:, None] * spectrum.pull)).reshape(*members.shape, -1)
        p = p.reshape(*members.shape, rank)
        if size <= rank:
            yield np.linalg.solve(np.eye(size) - p @ p.mT, r)
        else:  # Woodbury's identity gives a smaller system.
            yield r + p @ np.linalg.solve(np.eye(rank) - p.mT @ p, p.mT @ r)


def _best_damping(problem: _Problem, spectrum: _Spectrum, groups: np.ndarray) -> float:
    dampings = _DAMPINGS * spectrum.eigenvalues.sum() / len(problem.start)
    errors = np.zeros(len(dampings))
    for members in _equal_groups(groups, some_groups(groups, _CHOOSING)):
        errors += [np.sum(r**2) for r in _left_out_residuals(problem, spectrum, members, dampings)]
    return float(dampings[errors.argmin()])


def solved(
    features: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray,
    C: float | None = None,
    start: Weights | None = None,
) -> Solution:
    """For `values` (n, outputs). Without a `C`, it is the one with the least error on what is left out."""
    count, width = len(features), math.prod(features.shape[1:])
    if min(count, width) > _MOST_SIDE:
        raise InputError(
            f"an exact head takes at most {_MOST_SIDE} images or features, but there are {count} and "
            f"{width}; give --no_exact_head"
        )
    first = np.zeros((width + 1, values.shape[1])) if start is None else np.vstack(start).astype(float)
    problem = _Problem(features, values, np.sqrt(weights)[:, None], first)
    with threadpool_limits(1, "blas"):  # The rounding depends on the number of threads.
        spectrum = _spectrum(problem)
        if C is None:  # It is rounded, so that a command can give it again.
            C = float(f"{0.5 / _best_damping(problem, spectrum, groups):.2g}")
        damping = max(0.5 / C, 1e-12 * spectrum.eigenvalues.max())
        head = first + spectrum.basis @ (spectrum.pull / (spectrum.eigenvalues[:, None] + damping))
        left_out = np.empty(values.shape)
        for members in _equal_groups(groups, np.arange(count)):
            (residuals,) = _left_out_residuals(problem, spectrum, members, np.array([damping]))
            left_out[members] = values[members] - residuals / problem.roots[members]
    return Solution(Weights(head[:-1], head[-1]), C, left_out)
