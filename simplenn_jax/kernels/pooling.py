"""A max-pool by itself, with any stride and padding."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad

from simplenn_jax.base.errors import check_int
from simplenn_jax.kernels import compiled, windows
from simplenn_jax.kernels.direct import WIDEST_POOL


def _plain(x: Array, winners: Array | None = None, *, size: int, stride: int, padding: int, **_: Any) -> Any:
    if padding:
        # With given winners it is a linear map, which multiplies the padding by zero.
        x = jnp.pad(
            x, [(0, 0), *[(padding,) * 2] * 2, (0, 0)], constant_values=-jnp.inf if winners is None else 0
        )
    return windows.pool(x, size, stride, winners)


def _plain_picked(x: Array, winners: Array, **static: Any) -> list[Array]:
    return [_plain(x, winners, **static)[0]]


def _plain_unpooled(dy: Array, winners: Array, **static: Any) -> Sequence[Array]:
    x = jnp.zeros(static["shapes"][0], dy.dtype)
    return jax.vjp(lambda x: _plain_picked(x, winners, **static), x)[1]([dy])


def _pooled_like(x: Any, size: int, stride: int, padding: int, **_: Any) -> list[Any]:
    rows, columns = windows.window_counts(x.shape[1], x.shape[2], size, stride, padding)
    y = x.update(shape=(x.shape[0], rows, columns, x.shape[3]), weak_type=False)
    return [y, y.update(dtype=np.dtype(np.int8))]


# x -> (y, winners)
_pooled = compiled.handler("pooled", _plain, _pooled_like)
# These two take the winners as well. They are linear, and each is the other's transpose.
_picked = compiled.handler("picked", _plain_picked, lambda x, winners, **_: [winners.update(dtype=x.dtype)])
_unpooled = compiled.handler(
    "unpooled", _plain_unpooled, lambda dy, _, shapes, **__: [dy.update(shape=shapes[0])]
)


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], **static: Any) -> Any:
    y, winners = _pooled.bind(*primals, **static)
    (change,) = _picked.bind(*tangents, winners, **static)
    return [y, winners], [change, ad.Zero(jax.typeof(winners).to_tangent_aval())]


def _transposed_by(other: Any) -> Any:
    def rule(cotangents: Sequence[Any], _: Any, winners: Array, **static: Any) -> list[Any]:
        return [*other.bind(ad.instantiate_zeros(cotangents[0]), winners, **static), None]

    return rule


ad.primitive_jvps[_pooled] = _jvp
ad.primitive_transposes[_picked] = _transposed_by(_unpooled)
ad.primitive_transposes[_unpooled] = _transposed_by(_picked)


def has_compiled_form(images: Array, size: int) -> bool:
    return (
        images.ndim == 4
        and images.size > 0
        and size <= WIDEST_POOL
        and compiled.instructions(images.dtype) > 0
    )


def padded_maxpooling(images: Array, size: int, stride: int, padding: int) -> Array:
    """The padding, which is less than `size`, never wins."""
    static = {"size": size, "stride": stride, "padding": padding}
    if not has_compiled_form(images, size):
        return _plain(images, None, **static)[0]
    with jax.named_scope("maxpooling"):
        instructions = compiled.instructions(images.dtype)
        return _pooled.bind(images, instructions=instructions, shapes=(images.shape,), **static)[0]


@functools.partial(jax.jit, static_argnames=("size", "stride"))
def maxpooling(images: Array, size: int, stride: int | None = None) -> Array:
    """The maximum of each size x size window of NHWC images. By default windows do not overlap."""
    stride = size if stride is None else stride
    check_int("size", size)
    check_int("stride", stride)
    return padded_maxpooling(images, size, stride, 0)
