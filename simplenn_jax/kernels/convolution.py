"""Seven forms of one function: a convolution, then a max-pool without overlap, a bias and perhaps a ReLU.

On CPU, XLA's own convolution has no fast filter gradient inside a loop. So the CPU forms are our compiled
kernels, or else plain matrix products, whose derivatives are matrix products too, and autodiff needs no help.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from simplenn_jax.base.backend import for_cpu, multiplies_in_bfloat16
from simplenn_jax.base.trees import Shape
from simplenn_jax.kernels import compiled, direct, rounded, winograd, winograd_large
from simplenn_jax.kernels.linear import product, transposed_once
from simplenn_jax.kernels.relu import relu
from simplenn_jax.kernels.windows import (
    Geometry,
    pad_to,
    padding_and_phiZ,
    pick,
    pool,
    shifted_views,
)

_LAYOUT = ("NHWC", "HWIO", "NHWC")
# As in native/convolution.h. With fewer, XLA's Winograd beats our direct method.
_LEAST_WINOGRAD_CHANNELS = 8

Pooled = tuple[Array, Array | None]


class Form(NamedTuple):
    """`prepare` maps a kernel linearly to what `apply(kernel, bias, x, winners, geometry)` takes."""

    prepare: Callable[[Array, Geometry], Array]
    apply: Callable[[Array, Array | None, Array, Array | None, Geometry], Pooled]


def _pooled(y: Array, winners: Array | None, size: int) -> Pooled:
    return (y, None) if size == 1 else pool(y, size, size, winners)


def _native(kernel: Array, x: Array, winners: Array | None, g: Geometry) -> Pooled:
    # A convolution takes no algorithm, as a matrix product does, but it sums bfloat16 inputs in float32.
    operands = [a.astype(jnp.bfloat16) if multiplies_in_bfloat16() else a for a in (x, kernel)]
    y = lax.conv_general_dilated(
        operands[0], operands[1], [g.stride] * 2, [(g.padding, g.padding)] * 2, dimension_numbers=_LAYOUT
    )
    return _pooled(y.astype(x.dtype), winners, g.pool)


def _patches(kernel: Array, x: Array, winners: Array | None, g: Geometry) -> Pooled:
    phi = padding_and_phiZ(x, g.size, g.stride, g.padding)
    y = product(phi.reshape(-1, phi.shape[-1]), kernel.reshape(phi.shape[-1], -1))
    return _pooled(y.reshape(*phi.shape[:3], -1), winners, g.pool)


def _rounded(kernel: Array, x: Array, winners: Array | None, g: Geometry) -> Pooled:
    return _pooled(rounded.convolution(x, kernel, padding=g.padding), winners, g.pool)


def _tile_kernel(kernel: Array, g: Geometry) -> Array:
    """One copy of the kernel for each entry of a pooling window, placed within the window's tile."""
    slack = (g.pool - 1) * g.stride
    shifts = [(shift, slack - shift) for shift in range(0, slack + 1, g.stride)]
    copies = [jnp.pad(kernel, (down, across, (0, 0), (0, 0))) for across in shifts for down in shifts]
    return jnp.concatenate(copies, -1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _tile_product(kernel: Array, x: Array, stride: int) -> Array:
    """A convolution without padding, as (positions, out). XLA's is the faster going forward."""
    if kernel.shape[-1] < 32:  # For so few outputs it has only a slow one.
        return _tile_matrix_product(kernel, x, stride)
    y = lax.conv_general_dilated(x, kernel, (stride, stride), "VALID", dimension_numbers=_LAYOUT)
    return y.reshape(-1, kernel.shape[-1])


@functools.partial(jax.jit, static_argnums=(1, 2))  # Its many slices are then traced only once.
def _pixel_patches(x: Array, size: int, stride: int) -> Array:
    """The patch matrix transposed, so that pixels and not the few channels are on its fast axis."""
    planes = x.transpose(3, 0, 1, 2).reshape(-1, *x.shape[1:3], 1)
    tiles = jnp.stack([view for row in shifted_views(planes, size, stride) for view in row])
    return tiles.reshape(size * size * x.shape[-1], -1)


def _tile_matrix_product(kernel: Array, x: Array, stride: int) -> Array:
    with jax.named_scope("padding_and_phiZ"):
        tiles = _pixel_patches(x, len(kernel), stride)
    return tiles.T @ kernel.reshape(len(tiles), -1)


def _tile_product_jvp(
    stride: int, primals: tuple[Array, Array], tangents: tuple[Any, Any]
) -> tuple[Array, Array]:
    (kernel, x), (d_kernel, d_x) = primals, tangents
    pairs = [
        pair for pair in ((d_kernel, x), (kernel, d_x)) if not any(isinstance(a, SymbolicZero) for a in pair)
    ]
    terms = [_tile_matrix_product(*pair, stride) for pair in pairs]
    y = _tile_product(kernel, x, stride)
    return y, functools.reduce(lax.add, terms) if terms else jnp.zeros_like(y)


_tile_product.defjvp(_tile_product_jvp, symbolic_zeros=True)


def _tiles(kernel: Array, x: Array, winners: Array | None, g: Geometry) -> Pooled:
    """For few channels: one larger patch per pooling window gives all of the window's entries."""
    (rows, columns), size, stride = g.output(x), len(kernel), g.pool * g.stride
    with jax.named_scope("padding_and_phiZ"):
        x = pad_to(x, g.padding, (rows - 1) * stride + size, (columns - 1) * stride + size)
    y, shape = _tile_product(kernel, x, stride), (len(x), rows, columns, -1)
    return (y.reshape(shape), None) if g.pool == 1 else pick(jnp.split(y, g.pool**2, 1), shape, winners)


def _winograd(kernel: Array, x: Array, winners: Array | None, g: Geometry) -> Pooled:
    """For 3x3 filters. The outputs of one tile are one 2x2 pooling window."""
    n, (rows, columns) = len(x), g.output(x)
    down, across = (rows, columns) if g.pool == 2 else (-(-rows // 2), -(-columns // 2))
    y = winograd.tile_outputs(kernel, x, g.padding, down, across)
    if g.pool == 2:
        return pick(y, (n, rows, columns, -1), winners)
    y = lax.optimization_barrier(y.reshape(2, 2, *y.shape[1:])).transpose(2, 3, 1, 4, 0, 5)
    y = transposed_once(y)
    return y.reshape(n, 2 * down, 2 * across, -1)[:, :rows, :columns], None


def _winograd_large(kernel: Array, x: Array, winners: Array | None, g: Geometry) -> Pooled:
    y = winograd_large.window_outputs(kernel, x, g.pool)
    return (y[0], None) if g.pool == 1 else pick(y, y.shape[1:], winners)


def _compiled(kernel: Array, bias: Array | None, x: Array, winners: Array | None, g: Geometry) -> Pooled:
    return direct.convolution(x, kernel, bias, winners, g)


def _unchanged(kernel: Array, g: Geometry) -> Array:
    return kernel


def _in_xla(pooled: Callable[..., Pooled], prepare: Callable[[Array, Geometry], Array] = _unchanged) -> Form:
    """The bias and the ReLU follow `pooled(kernel, x, winners, geometry)`."""

    def apply(kernel: Array, bias: Array | None, x: Array, winners: Array | None, g: Geometry) -> Pooled:
        y, winners = pooled(kernel, x, winners, g)
        y = transposed_once(y if bias is None else y + bias[None, None, None])
        return (relu(y), None) if g.rectified else (y, winners)

    return Form(prepare, apply)


FORMS = {
    "compiled": Form(_unchanged, _compiled),
    "native": _in_xla(_native),
    "patches": _in_xla(_patches),
    "rounded": _in_xla(_rounded),
    "tiles": _in_xla(_tiles, _tile_kernel),
    "winograd": _in_xla(_winograd, lambda kernel, g: winograd.transformed_kernel(kernel)),
    "winograd_large": _in_xla(_winograd_large, lambda kernel, g: winograd_large.transformed_kernel(kernel)),
}


def _suits_large_tiles(rows: int, columns: int, channels: int) -> bool:
    """Each tile saves work, if few are wasted at the edge, but the larger kernel must be read and summed."""
    large, small = (-(-rows // side) * -(-columns // side) for side in (4, 2))
    return 36 * large < 0.8 * 16 * small and 32 * large >= max(channels, 64)


def choose_form(g: Geometry, shape: Shape, dtype: Any) -> Form:
    """For images of `shape`."""
    if not for_cpu():
        return FORMS["native"]
    channels = shape[2]
    instructions = compiled.instructions(dtype) if g.pool <= direct.WIDEST_POOL else compiled.NONE
    if multiplies_in_bfloat16() and channels > 4:
        return FORMS[
            "compiled" if instructions == compiled.BFLOAT16 else "rounded" if g.stride == 1 else "patches"
        ]
    # Tiles and Winograd round each entry of a window differently, which can split an exact tie.
    # Any winner gives a valid derivative, but float64 is kept for exact agreement with simpleNN.
    has_tiles = dtype == jnp.float32 and g.pool <= 2
    ours_is_faster = instructions != compiled.NONE and channels >= _LEAST_WINOGRAD_CHANNELS
    if has_tiles and channels > 4 and (g.size, g.stride) == (3, 1) and not ours_is_faster:
        return FORMS["winograd_large" if g.padding == 1 and _suits_large_tiles(*shape) else "winograd"]
    if instructions != compiled.NONE:
        return FORMS["compiled"]
    return FORMS["tiles" if has_tiles and channels <= 4 else "patches"]


def prepared_kernel(kernel: Array, g: Geometry, shape: Shape) -> Array:
    """A (row, column, in, out) kernel as `convolve` takes it for images of `shape`; linear."""
    return choose_form(g, shape, kernel.dtype).prepare(kernel, g)


def convolve(prepared: Array, bias: Array | None, x: Array, winners: Array | None, g: Geometry) -> Pooled:
    """The outputs, and the winners of their pool unless a ReLU follows. Given `winners`, it uses those."""
    return choose_form(g, x.shape[1:], x.dtype).apply(prepared, bias, x, winners, g)
