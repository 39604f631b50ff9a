"""Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), for a padding of 1.

A 6x6 tile gives 4x4 outputs with 36 products in place of 144. The transformed images are also 1.8 times
smaller than those of `winograd`, but the transformed kernel is 2.25 times as large.

Each transform is one loop down the rows and one across. In the axes' letters, i and j count within a
transformed tile, r and c within its outputs, and p and q within a pooling window.
"""

import functools
import itertools
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array, lax

from simplenn_jax.kernels.linear import Map, batched_product, computed_once, linear_map, times
from simplenn_jax.kernels.windows import pad_to

_POINTS = np.array([0, 1, -1, 2, -2], np.float32)
_AT = np.column_stack([np.vander(_POINTS, 4, increasing=True).T, [0, 0, 0, 1]]).astype(np.float32)
_G = np.vstack([np.vander(_POINTS, 3, increasing=True) / np.array([[4, -6, -6, 24, 24]]).T, [0, 0, 1]])
_BT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    np.float32,
)
# Going backward, four lines get their own tile's six entries, and one entry of each neighbouring tile.
_OVERLAP = np.column_stack([_BT.T[1:5], [_BT[5, 5], 0, 0, 0], [0, 0, 0, _BT[0, 0]]]).astype(np.float32)
_kernels = times(np.kron(_G, _G).astype(np.float32))


def transformed_kernel(kernel: Array) -> Array:
    return _kernels(kernel.reshape(9, -1)).reshape(36, *kernel.shape[2:])


def _mixed(factors: np.ndarray, terms: Sequence[Array], axes: Sequence[int]) -> Array:
    """The sum of factors[..., k] * terms[k], with the other axes of `factors` at `axes` of the result.

    With the factors broadcast this is one loop, where stacking the results would copy them again.
    """
    sizes, rest = dict(zip(axes, factors.shape, strict=False)), iter(terms[0].shape)
    shape = [sizes.get(axis) or next(rest) for axis in range(terms[0].ndim + len(axes))]
    others = [axis for axis in range(len(shape)) if axis not in sizes]
    products = [
        lax.mul(lax.broadcast_in_dim(term, shape, others), lax.broadcast_in_dim(factors[..., k], shape, axes))
        for k, term in enumerate(terms)
    ]
    return computed_once(functools.reduce(lax.add, products))


def _along(x: Array, *axes: int) -> list[Array]:
    """`x` at each index of `axes`, with the last of them running fastest."""
    places = itertools.product(*(range(x.shape[axis]) for axis in axes))
    return [
        x[tuple(dict(zip(axes, at, strict=True)).get(a, slice(None)) for a in range(x.ndim))] for at in places
    ]


def _viewed(x: Array, *shape: int) -> Array:
    """Reshaped behind a barrier, which keeps the reshape's divisions out of the next loop."""
    return computed_once(x.reshape(shape))


def _lines(x: Array, axis: int) -> list[Array]:
    """The six lines of every tile."""
    return [lax.slice_in_dim(x, line, x.shape[axis] - 5 + line, 4, axis) for line in range(6)]


def _overlapped(entries: list[Array], axis: int) -> Array:
    """The transpose of mixing `_lines` by B', without the padding. The tiles are counted on `axis`."""

    def shifted(x: Array, by: int) -> Array:
        widths = [(by, -by, 0) if a == axis else (0, 0, 0) for a in range(x.ndim)]
        return lax.pad(x, np.zeros((), x.dtype), widths)

    return _mixed(_OVERLAP, [*entries, shifted(entries[5], 1), shifted(entries[0], -1)], [axis + 1])


@functools.lru_cache(maxsize=256)
def _tiling(rows: int, columns: int) -> tuple[Map, Map]:
    """From images to their transformed tiles (i, j, n, down, across, channels), and the transpose."""
    down, across = -(-rows // 4), -(-columns // 4)

    def tiles(x: Array) -> Array:
        padded = computed_once(pad_to(x, 1, 4 * down + 2, 4 * across + 2))
        return _mixed(_BT, _lines(_mixed(_BT, _lines(padded, 1), [0]), 3), [1])

    def images(tiles: Array) -> Array:
        n = tiles.shape[2]
        lines = _viewed(_overlapped(_along(tiles, 1), 3), 6, n, down, -1)
        return _viewed(_overlapped(_along(lines, 0), 1), n, 4 * down, 4 * across, -1)[:, :rows, :columns]

    return jax.jit(tiles), jax.jit(images)


@functools.lru_cache(maxsize=256)
def _untiling(pool: int, down: int, across: int, out: int) -> tuple[Map, Map]:
    """From products (36, tiles, out) to outputs (q p, n, down r, across c, out), and the transpose."""
    side = 4 // pool
    factors = _AT.reshape(side, pool, 6).transpose(1, 0, 2)
    back = factors.reshape(4, 6).T

    def outputs(products: Array) -> Array:
        half = _mixed(factors, _along(_viewed(products, 6, 6, -1, out), 1), [0, 3])  # (q, i, tiles, c, out)
        y = _mixed(factors, _along(_viewed(half, pool, 6, -1, across * side * out), 1), [1, 3])
        return _viewed(y, pool**2, -1, down * side, across * side, out)

    def products(y: Array) -> Array:
        half = _mixed(back, _along(_viewed(y, pool, pool, -1, side, across * side * out), 1, 3), [1])
        return _mixed(back, _along(_viewed(half, pool, 6, -1, side, out), 0, 3), [1]).reshape(36, -1, out)

    return jax.jit(outputs), jax.jit(products)


def window_outputs(kernel: Array, x: Array, pool: int) -> Array:
    """Each pooling window's outputs, as (pool * pool, n, rows, columns, out). The row index runs fastest."""
    _, rows, columns, channels = x.shape
    with jax.named_scope("padding_and_phiZ"):
        tiles = linear_map(*_tiling(rows, columns), x)
    products = batched_product(tiles.reshape(36, -1, channels), kernel)
    y = linear_map(*_untiling(pool, *tiles.shape[3:5], kernel.shape[2]), products)
    return y[:, :, : rows // pool, : columns // pool]
