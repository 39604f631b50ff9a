"""A convolution of stride 1 that multiplies in bfloat16 and sums in float32, with its two derivatives.

XLA's CPU convolution ignores bfloat16 hardware, and its matrix products use it. They are then so fast that
copying decides the time, so each of the three products copies 16-bit numbers, once.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.kernels.linear import bilinear, matmul, transposed
from simplenn_jax.kernels.windows import pad_to


def _patch_matrix(images: Array, size: int, padding: int) -> Array:
    """`padding_and_phiZ` as a bfloat16 matrix, written by one loop and not concatenated from slices."""
    n, height, width, channels = images.shape
    height, width = height + 2 * padding, width + 2 * padding
    # XLA would widen bfloat16 to float32 and back in order to move it. It leaves integers alone.
    bits = lax.bitcast_convert_type(images.astype(jnp.bfloat16), jnp.uint16)
    pixels = lax.optimization_barrier(pad_to(bits, padding, height, width)).reshape(n, 1, -1, channels)
    # Repeat the pixels, and read them back in lines that are one longer: line p then starts at pixel p.
    count = height * width
    lines = jnp.broadcast_to(pixels, (n, count + 1, count, channels)).reshape(n, count, count + 1, channels)
    windows = lines[:, :, : size * width].reshape(n, height, width, size, width, channels)
    windows = windows[:, : height - size + 1, : width - size + 1, :, :size]
    patches = lax.optimization_barrier(lax.bitcast_convert_type(windows, jnp.bfloat16))
    return patches.reshape(-1, size * size * channels)


def _outputs(x: Array, kernel: Array, *, padding: int) -> Array:
    size = len(kernel)
    with jax.named_scope("padding_and_phiZ"):
        patches = _patch_matrix(x, size, padding)
    y = matmul(patches, kernel.reshape(patches.shape[1], -1), bfloat16=True)
    return y.reshape(len(x), x.shape[1] + 2 * padding - size + 1, -1, kernel.shape[3])


def _correlations(images: Array, size: int, padding: int, others: Array) -> Array:
    """(the channels of `others`, size, size, the channels of `images`)."""
    columns = transposed(others.reshape(-1, others.shape[3]).astype(jnp.bfloat16))
    with jax.named_scope("padding_and_phiZ"):
        patches = _patch_matrix(images, size, padding)
    return matmul(columns, patches, bfloat16=True).reshape(len(columns), size, size, -1)


def _kernel_gradient(x: Array, dy: Array, *, padding: int) -> Array:
    """From the narrower one's patches. The forward pass has made those of x, and the backward pass dy's."""
    size = x.shape[1] + 2 * padding - dy.shape[1] + 1
    if x.shape[3] < dy.shape[3]:
        # Without a barrier, XLA folds a small result's transpose into the product, and cannot run that.
        turned = lax.optimization_barrier(_correlations(x, size, padding, dy))
        return transposed(turned.reshape(len(turned), -1)).reshape(*turned.shape[1:], -1)
    return _correlations(dy, size, size - 1 - padding, x)[:, ::-1, ::-1].transpose(1, 2, 0, 3)


def _input_gradient(dy: Array, kernel: Array, padding: int) -> Array:
    return convolution(dy, kernel[::-1, ::-1].swapaxes(2, 3), padding=len(kernel) - 1 - padding)


convolution = bilinear(
    "rounded_convolution",
    _outputs,
    lambda dy, kernel, padding: _input_gradient(dy, kernel, padding),
    lambda dy, x, padding: _by_kernel(x, dy, padding=padding),
)
_by_kernel = bilinear(
    "rounded_kernel_gradient",
    _kernel_gradient,
    lambda kernel, dy, padding: _input_gradient(dy, kernel, padding),
    lambda kernel, x, padding: convolution(x, kernel, padding=padding),
)
