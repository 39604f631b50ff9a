"""Symmetric matrices, of which only the entries on and above the diagonal are kept up to date."""

import ctypes
import functools
import itertools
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


_add_gram = compiled.handler("add_gram", _plain_gram, lambda total, _: [total], in_place=True)
_row_products = compiled.handler("row_products", lambda left, right: [left @ right.T], _products_like)


@functools.cache
def _connect_blas() -> None:
    from scipy.linalg import cython_blas  # pyright: ignore[reportAttributeAccessIssue]

    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsules = [cython_blas.__pyx_capi__[name] for name in ("ssyrk", "sgemm", "dsyrk", "dgemm")]
    library: Any = compiled.library()
    library.simplenn_use_blas(*(ctypes.c_void_p(address_of(each, name_of(each))) for each in capsules))


def _takes_blas() -> bool:
    if compiled.instructions(jnp.float32) == compiled.NONE:
        return False
    _connect_blas()
    return True


def add_gram(total: Array, rows: Array) -> Array:
    """total + rows' rows."""
    with jax.named_scope("symmetric_product"):
        return (_add_gram.bind if _takes_blas() else _plain_gram)(total, rows)[0]


def row_products(left: Array, right: Array) -> Array:
    """left right'."""
    with jax.named_scope("symmetric_product"):
        return _row_products.bind(left, right)[0] if _takes_blas() else left @ right.T


def filled(matrix: Array) -> Array:
    return jnp.triu(matrix) + jnp.triu(matrix, 1).T


def cholesky(matrix: Array, shifts: Array) -> Array:
    """The lower factor of matrix + diag(shifts); NaN if that is not positive definite."""
    with jax.named_scope("factorisation"):
        shifted = matrix + jnp.diag(jnp.broadcast_to(shifts, len(matrix)))
        # LAPACK reads columns, so this transposition moves nothing.
        return lax.linalg.cholesky(shifted.T, symmetrize_input=False)


def solved(factor: Array, right: Array) -> Array:
    with jax.named_scope("solve"):
        return jax.scipy.linalg.cho_solve((factor, True), right)
