"""Convolution and pooling for any window: of any rank, with unequal sides, dilated or in groups.

Inputs are (n, *positions, channels) and already padded. Square windows have faster forms in `convolution`.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from simplenn_jax.base.backend import for_cpu, multiplies_in_bfloat16
from simplenn_jax.kernels.linear import bilinear, column_sums, computed_once, tall_product, transposed_once

# Each entry of a window is an operation in the compiled program. Larger windows are left to XLA.
MOST_ENTRIES = 128


class Window(NamedTuple):
    """One number per spatial axis."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.sizes, self.dilations, strict=True)]

    @property
    def tiles_the_input(self) -> bool:
        return self.sizes == self.strides and set(self.dilations) == {1}

    def counts(self, lengths: Sequence[int]) -> list[int]:
        return [
            (n - span) // step + 1 for n, span, step in zip(lengths, self.spans, self.strides, strict=True)
        ]


def _along(x: Array, axis: int, size: int, stride: int, dilation: int) -> list[Array]:
    # Splitting the axis by the stride makes every view a slice of stride 1, whose transpose is a plain pad.
    reach = (size - 1) * dilation
    count = (x.shape[axis] - reach - 1) // stride + 1
    length = count + reach // stride
    widths = [(0, length * stride - x.shape[a] if a == axis else 0, 0) for a in range(x.ndim)]
    phases = lax.pad(x, np.zeros((), x.dtype), widths).reshape(
        *x.shape[:axis], length, stride, *x.shape[axis + 1 :]
    )
    return [
        lax.index_in_dim(lax.slice_in_dim(phases, start, start + count, axis=axis), phase, axis + 1, False)
        for start, phase in (divmod(i * dilation, stride) for i in range(size))
    ]


def entries(x: Array, window: Window) -> list[Array]:
    """For each entry of the window, in row-major order, its value at every position. Axis 0 is the batch."""
    views = [x]
    for axis, numbers in enumerate(zip(*window, strict=True), 1):
        views = (
            views
            if numbers[:2] == (1, 1)
            else [part for view in views for part in _along(view, axis, *numbers)]
        )
    return views


def _native(kernel: Array, x: Array, window: Window, groups: int) -> Array:
    last = x.ndim - 1
    images, spatial = (0, last, *range(1, last)), range(last - 1)
    numbers = lax.ConvDimensionNumbers(images, (last, last - 1, *spatial), images)
    left, right = (a.astype(jnp.bfloat16) if multiplies_in_bfloat16() else a for a in (x, kernel))
    return lax.conv_general_dilated(
        left, right, window.strides, "VALID", None, window.dilations, numbers, groups
    ).astype(x.dtype)


def patches(x: Array, window: Window) -> Array:
    """(n, *positions, entries, channels)."""
    counts, rank, channels = window.counts(x.shape[1:-1]), len(window.sizes), x.shape[-1]
    if window.tiles_the_input:
        pairs = list(zip(counts, window.sizes, strict=True))
        split = x[:, *(slice(count * size) for count, size in pairs)].reshape(
            len(x), *sum(pairs, ()), channels
        )
        turned = split.transpose(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1)
        return turned.reshape(len(x), *counts, -1, channels)
    if math.prod(window.sizes) <= MOST_ENTRIES:
        return jnp.concatenate(entries(x, window), -1).reshape(len(x), *counts, -1, channels)
    for axis, (count, size, stride, dilation) in enumerate(zip(counts, *window, strict=True)):
        x = jnp.take(x, np.arange(count)[:, None] * stride + np.arange(size)[None] * dilation, axis + 1)
        x = jnp.moveaxis(x, axis + 2, -2)
    return x.reshape(len(x), *counts, -1, channels)


def _each_channel(x: Array, kernel: Array, *, window: Window, lengths: tuple[int, ...]) -> Array:
    views = entries(computed_once(x), window)
    terms = [view * jnp.broadcast_to(row, view.shape) for view, row in zip(views, kernel, strict=True)]
    return computed_once(functools.reduce(lax.add, terms))


def _by_inputs(dy: Array, kernel: Array, *, window: Window, lengths: tuple[int, ...]) -> Array:
    """Another such convolution. Autodiff would loop over padded terms, which XLA cannot vectorise."""
    axes = zip(lengths, dy.shape[1:-1], window.spans, window.strides, strict=True)
    widths = [(span - 1, length - (count - 1) * step - 1, step - 1) for length, count, span, step in axes]
    spread = lax.pad(dy, np.zeros((), dy.dtype), [(0, 0, 0), *widths, (0, 0, 0)])
    return _each_channel(spread, kernel[::-1], window=window._replace(strides=(1,) * len(widths)), lengths=())


def _by_kernel(dy: Array, x: Array, *, window: Window, lengths: tuple[int, ...]) -> Array:
    products = [(view * dy).reshape(1, -1, dy.shape[-1]) for view in entries(x, window)]
    return jnp.concatenate([column_sums(product)[0] for product in products])


_depthwise = bilinear("depthwise_convolution", _each_channel, _by_inputs, _by_kernel)


def convolve_any(kernel: Array, x: Array, window: Window, groups: int) -> Array:
    """`kernel` is (*window.sizes, the input channels of one group, output channels)."""
    *_, inputs, outputs = kernel.shape
    if not for_cpu() or (
        math.prod(window.sizes) > MOST_ENTRIES and not (groups == 1 and window.tiles_the_input)
    ):
        return _native(kernel, x, window, groups)
    if inputs == 1 and groups > 1:
        x = x if outputs == groups else jnp.repeat(x, outputs // groups, -1)
        return _depthwise(x, kernel.reshape(-1, outputs), window=window, lengths=x.shape[1:-1])
    rows, parts = jnp.split(patches(x, window), groups, -1), jnp.split(kernel.reshape(-1, outputs), groups, 1)
    y = [tall_product(left.reshape(-1, len(right)), right) for left, right in zip(rows, parts, strict=True)]
    return transposed_once(jnp.concatenate(y, 1).reshape(*rows[0].shape[:-2], outputs))
