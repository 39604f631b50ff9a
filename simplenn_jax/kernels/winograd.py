"""Winograd's F(2x2, 3x3) (Lavin and Gray, 2016).

A 4x4 tile d gives the 2x2 outputs A'[(G w G') * (B' d B)]A with 16 products in place of 36.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from simplenn_jax.kernels.linear import Map, batched_product, linear_map, times
from simplenn_jax.kernels.windows import pad_to, shifted_views

_G = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
_AT = np.array([[1, 1, 1, 0], [0, 1, -1, -1]], np.float32)
_kernels, _outputs = times(np.kron(_G, _G)), times(np.einsum("ri,cj->crij", _AT, _AT).reshape(4, 16))


def transformed_kernel(kernel: Array) -> Array:
    return _kernels(kernel.reshape(9, -1)).reshape(16, *kernel.shape[2:])


def _times_b(d: Sequence[Array]) -> list[Array]:
    return [lax.sub(d[0], d[2]), lax.add(d[1], d[2]), lax.sub(d[2], d[1]), lax.sub(d[1], d[3])]


def _overlap_add(m: Sequence[Array], axis: int) -> list[Array]:
    """The transpose of `_times_b` along `axis`: the even and the odd lines, which two tiles add to."""

    def shifted(lines: Array, by: int) -> Array:
        widths = [(by, 1 - by, 0) if a == axis else (0, 0, 0) for a in range(4)]
        return lax.pad(lines, np.zeros((), lines.dtype), widths)

    even = lax.add(shifted(m[0], 0), shifted(lax.sub(lax.add(m[1], m[2]), m[0]), 1))
    return [even, lax.sub(shifted(lax.add(lax.sub(m[1], m[2]), m[3]), 0), shifted(m[3], 1))]


@functools.lru_cache(maxsize=256)
def _tiling(rows: int, columns: int, padding: int, down: int, across: int) -> tuple[Map, Map]:
    """From images to their transformed tiles (16, n, down, across, channels), and the transpose."""

    def tiles(x: Array) -> Array:
        views = shifted_views(pad_to(x, padding, 2 * down + 2, 2 * across + 2), 4, 2)
        by_column = [_times_b(column) for column in zip(*views, strict=True)]
        return jnp.stack([entry for row in zip(*by_column, strict=True) for entry in _times_b(row)])

    def images(tiles: Array) -> Array:
        # Autodiff would make one loop over 16 padded terms, which XLA cannot vectorise.
        m = jnp.unstack(tiles)
        lines = lax.optimization_barrier([_overlap_add(m[j::4], 1) for j in range(4)])
        phases = lax.optimization_barrier([_overlap_add(line, 2) for line in zip(*lines, strict=True)])
        whole = jnp.stack([jnp.stack(pair, 3) for pair in phases], 2)
        return pad_to(whole.reshape(len(whole), 2 * down + 2, 2 * across + 2, -1), -padding, rows, columns)

    return jax.jit(tiles), jax.jit(images)


def tile_outputs(kernel: Array, x: Array, padding: int, down: int, across: int) -> Array:
    """Each tile's four outputs, as (4, n, down, across, out). The row index runs fastest."""
    with jax.named_scope("padding_and_phiZ"):
        tiles = linear_map(*_tiling(*x.shape[1:3], padding, down, across), x)
    products = batched_product(tiles.reshape(16, -1, x.shape[-1]), kernel)
    # As sums, XLA would recompute the output transform inside each of its 16 consumers going backward.
    # It would make such sums of this product, too, if it could see through the barrier.
    # The reshape comes first, or its divisions would end up in the loops on either side.
    return lax.optimization_barrier(_outputs(products.reshape(16, -1)).reshape(4, len(x), down, across, -1))
