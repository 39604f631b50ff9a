"""Sliding windows over images: the patch matrix, and max-pooling with one winner."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from simplenn_jax.base.errors import InputError, check_int
from simplenn_jax.kernels.linear import summed

# Each entry of a window is an operation in the compiled program.
MAX_WINDOW = 32

# The entries of every pooling window: a list, or one array stacked on its first axis.
Candidates = list[Array] | Array


def window_counts(rows: int, columns: int, size: int, stride: int, padding: int = 0) -> tuple[int, int]:
    """How many windows fit down and across; sizes round down."""
    if min(rows, columns) + 2 * padding < size:
        raise InputError(
            f"a {size}x{size} window does not fit its {rows}x{columns} input, so the image shrinks to "
            "nothing; pad, pool less or use larger images"
        )
    return (rows + 2 * padding - size) // stride + 1, (columns + 2 * padding - size) // stride + 1


class Geometry(NamedTuple):
    """Of a square convolution, and of the max-pool without overlap that follows it."""

    size: int
    stride: int
    padding: int
    pool: int
    rectified: bool = False  # Whether a ReLU comes last.

    def output(self, x: Array) -> tuple[int, int]:
        rows, columns = window_counts(x.shape[1], x.shape[2], self.size, self.stride, self.padding)
        return rows // self.pool, columns // self.pool


def pad_to(images: Array, before: int, rows: int, columns: int) -> Array:
    """Put `before` zeros above and to the left, then pad or crop the far sides to rows x columns."""
    after = rows - before - images.shape[1], columns - before - images.shape[2]
    widths = [(0, 0, 0), (before, after[0], 0), (before, after[1], 0), (0, 0, 0)]
    return lax.pad(images, np.zeros((), images.dtype), widths)


def shifted_views(images: Array, size: int, stride: int, padding: int = 0) -> list[list[Array]]:
    """`views[i][j]` holds entry (i, j) of every window, as (n, rows, columns, channels)."""
    if images.ndim != 4:
        raise InputError(f"images must have shape (n, rows, columns, channels), not {images.shape}")
    check_int("size", size)
    check_int("stride", stride)
    check_int("padding", padding, least=0)
    n, height, width, channels = images.shape
    rows, columns = window_counts(height, width, size, stride, padding)
    # Splitting each axis by the stride makes every view a slice of stride 1. Its transpose is then a
    # plain pad, where XLA would otherwise run a slow interior one.
    reach = (size - 1) // stride
    padded = pad_to(images, padding, (rows + reach) * stride, (columns + reach) * stride)
    phases = padded.reshape(n, rows + reach, stride, columns + reach, stride, channels)

    def view(i: int, j: int) -> Array:
        (a, p), (b, q) = divmod(i, stride), divmod(j, stride)
        part = lax.slice(phases, (0, a, p, b, q, 0), (n, a + rows, p + 1, b + columns, q + 1, channels))
        return lax.reshape(part, (n, rows, columns, channels))

    return [[view(i, j) for j in range(size)] for i in range(size)]


@functools.partial(jax.jit, static_argnames=("size", "stride", "padding"))
def padding_and_phiZ(images: Array, size: int, stride: int = 1, padding: int = 0) -> Array:
    """The patch matrix (n, rows, columns, size*size*channels); its last axis is (row, column, channel)."""
    return jnp.concatenate([view for row in shifted_views(images, size, stride, padding) for view in row], -1)


def pool_candidates(images: Array, size: int, stride: int) -> Candidates:
    """Each window's entries, with the row index running fastest."""
    check_int("size", size, most=MAX_WINDOW)
    if stride == size and images.ndim == 4:
        n, height, width, channels = images.shape
        rows, columns = window_counts(height, width, size, stride)
        split = images[:, : rows * size, : columns * size].reshape(n, rows, size, columns, size, channels)
        return split.transpose(4, 2, 0, 1, 3, 5).reshape(size * size, n, rows, columns, channels)
    views = shifted_views(images, size, stride)
    return [views[i][j] for j in range(size) for i in range(size)]


def _listed(candidates: Candidates) -> list[Array]:
    return candidates if isinstance(candidates, list) else list(jnp.unstack(candidates))


def won(winners: Array, index: Any, dtype: Any) -> Array:
    """1 where `index` won, else 0."""
    # XLA turns any comparison here into a select, and on CPU that into a branch that the processor
    # cannot predict. Arithmetic vectorises, and is several times as fast.
    distance = lax.abs(winners.astype(dtype) - np.asarray(index, dtype))
    return lax.max(lax.sub(np.ones((), dtype), distance), np.zeros((), dtype))


def unpooled(cotangent: Array, winners: Array | None, size: int) -> Array:
    """The derivative by each entry of the windows, stacked on axis 1, from that by their maximum."""
    if winners is None:
        return cotangent
    return jnp.stack([cotangent * won(winners, index, cotangent.dtype) for index in range(size**2)], 1)


@functools.partial(jax.checkpoint, prevent_cse=False)  # Saves the winners, not their larger masks.
def _select(candidates: Candidates, winners: Array) -> Array:
    if not isinstance(candidates, list):
        indices = np.arange(len(candidates)).reshape(-1, *[1] * winners.ndim)
        return summed(candidates * won(winners[None], indices, candidates.dtype))
    return functools.reduce(lax.add, [lax.mul(c, won(winners, i, c.dtype)) for i, c in enumerate(candidates)])


@jax.custom_jvp
def _largest(candidates: Candidates, winners: Array) -> Array:
    return functools.reduce(lax.max, _listed(candidates))


@_largest.defjvp
def _largest_jvp(primals: tuple[Any, Array], tangents: tuple[Any, Array]) -> tuple[Array, Array]:
    return _largest(*primals), _select(tangents[0], primals[1])


@jax.jit
def _first_largest(candidates: list[Array]) -> Array:
    # A chain of selects between constants vectorises on CPU; argmax does not. Nor may this look for
    # equality with the maximum: XLA can compute a candidate twice, and round it differently.
    best = candidates[0]
    winners = jnp.zeros(best.shape, jnp.int8 if len(candidates) < 128 else jnp.int16)
    for index, candidate in enumerate(candidates[1:], 1):
        winners = lax.select(lax.gt(candidate, best), lax.full_like(winners, index), winners)
        best = lax.max(best, candidate)
    return winners


def pick(candidates: Candidates, shape: tuple[int, ...], winners: Array | None) -> tuple[Array, Array]:
    """The largest of the candidates and its index, or the one at the given `winners`, both as `shape`.

    The derivative goes to the first largest alone, so ties need no special care.
    """
    with jax.named_scope("maxpooling"):
        if winners is not None:
            return _select(candidates, winners.reshape(_listed(candidates)[0].shape)).reshape(shape), winners
        found = _first_largest(_listed(lax.stop_gradient(candidates)))
        return _largest(candidates, found).reshape(shape), found.reshape(shape)


def pool(images: Array, size: int, stride: int, winners: Array | None = None) -> tuple[Array, Array]:
    candidates = pool_candidates(images, size, stride)
    return pick(candidates, candidates[0].shape, winners)
