"""Symmetric matrices, of which only the entries on and above the diagonal are kept up to date."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.base.backend import for_cpu
from simplenn_jax.kernels import compiled

# XLA's form skips the blocks below the diagonal, of so many a side.
_BLOCKS = 4


def _plain_gram(total: Array, rows: Array) -> list[Array]:
    if not for_cpu():
        return [total + rows.T @ rows]
    columns = lax.optimization_barrier(rows.T)
    edges = sorted({len(total) * i // _BLOCKS for i in range(_BLOCKS + 1)})
    for first, end in itertools.pairwise(edges):
        total = total.at[first:end, first:].add(columns[first:end] @ rows[:, first:])
    return [total]


def _products_like(left: Any, right: Any) -> list[Any]:
    return [left.update(shape=(left.shape[0], right.shape[0]))]


def _plain_cholesky(matrix: Array, shifts: Array) -> list[Array]:
    return [lax.linalg.cholesky(matrix.T + jnp.diag(shifts), symmetrize_input=False).T]


def _kernel(
    name: str, plain: Callable[..., list[Array]], like: Callable[..., list[Any]], **options: Any
) -> Callable[[Array, Array], Array]:
    primitive = compiled.handler(
        name, lambda *arrays, **_: plain(*arrays), lambda *arrays, **_: like(*arrays), **options
    )

    def run(first: Array, second: Array) -> Array:
        instructions = compiled.instructions(jnp.float32)  # These kernels take float64 too.
        with jax.named_scope(name):
            if instructions == compiled.NONE:
                return plain(first, second)[0]
            return primitive.bind(first, second, instructions=instructions)[0]

    return run


# (total, rows) -> total + rows' rows
add_gram = _kernel("add_gram", _plain_gram, lambda total, _: [total], in_place=True)
# (left, right) -> left right'
row_products = _kernel("row_products", lambda left, right: [left @ right.T], _products_like)
# (matrix, shifts) -> the upper triangular U with U'U = matrix + diag(shifts), or with a NaN if there is none
cholesky = _kernel("cholesky", _plain_cholesky, lambda matrix, _: [matrix])
# (U, b) -> (U'U)^-1 b, for a vector b
solved = _kernel("solve", lambda u, b: [jax.scipy.linalg.cho_solve((u.T, True), b)], lambda _, b: [b])


def filled(matrix: Array) -> Array:
    return jnp.triu(matrix) + jnp.triu(matrix, 1).T
