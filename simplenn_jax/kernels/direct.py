"""A convolution with its max-pool, bias and ReLU as compiled kernels, which make no patch matrix.

A ReLU is one more entry of the pooling window, whose value is zero. For given winners, y . dy is then linear
in each of x, the weights and dy. The three derivatives of that number are the three kernels, so each one's
transposes are the other two.

An empty array stands for a bias or winners that are not there. A further operand after those that are named
here is the kernel in its packed form, from `packing.py`. It changes no result, so derivatives drop it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from simplenn_jax.base.backend import multiplies_in_bfloat16
from simplenn_jax.kernels import compiled, windows

# As in native/kernels.h.
WIDEST_POOL, _RECTIFIED = 11, -1

Static = dict[str, Any]


def _sums(x: Array, kernel: Array, stride: int, padding: int, **_: Any) -> Array:
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(
        x, kernel, [stride] * 2, [(padding, padding)] * 2, None, None, layout, precision="highest"
    )


def _with_bias(y: Array, bias: Array) -> Array:
    return y + bias[None, None, None] if bias.size else y


def _unless_rectified(y: Array, winners: Array) -> Array:
    return jnp.where(winners == _RECTIFIED, 0, y) if winners.size else y


def _plain_largest(x: Array, kernel: Array, bias: Array, *_: Array, **static: Any) -> list[Array]:
    y, winners = windows.pool(_sums(x, kernel, **static), static["pool"], static["pool"])
    y = _with_bias(y, bias)
    if static["rectified"]:
        winners = jnp.where(y <= 0, _RECTIFIED, winners)
    is_kept = static["shapes"][1] == y.shape
    return [_unless_rectified(y, winners), winners if is_kept else compiled.absent(np.int8)]


def _plain_outputs(x: Array, kernel: Array, bias: Array, winners: Array, *_: Array, **static: Any) -> Any:
    y = _sums(x, kernel, **static)
    if static["pool"] > 1:
        y = windows.pool(y, static["pool"], static["pool"], winners)[0]
    return [_unless_rectified(_with_bias(y, bias), winners)]


def _plain_input_gradient(dy: Array, kernel: Array, winners: Array, *_: Array, **static: Any) -> Any:
    x = jnp.zeros(static["shapes"][0], dy.dtype)
    return jax.vjp(lambda x: _plain_outputs(x, kernel, compiled.absent(), winners, **static), x)[1]([dy])


def _plain_kernel_gradient(x: Array, dy: Array, winners: Array, **static: Any) -> Any:
    weights = [jnp.zeros(shape, dy.dtype) for shape in static["shapes"]]
    return jax.vjp(lambda *weights: _plain_outputs(x, *weights, winners, **static), *weights)[1]([dy])


def float_results(first: Any, *_: Any, shapes: Sequence[tuple[int, ...]], **static: Any) -> list[Any]:
    return [first.update(shape=shape, weak_type=False) for shape in shapes]


def _result_and_winners(*operands: Any, **static: Any) -> list[Any]:
    y, winners = float_results(*operands, **static)
    return [y, winners.update(dtype=np.dtype(np.int8))]


# (x, kernel, bias) -> (y, winners)
largest = compiled.handler("largest", _plain_largest, _result_and_winners)
# (x, kernel, bias, winners) -> y
outputs = compiled.handler("outputs", _plain_outputs, float_results)
# (dy, kernel, winners) -> dx
input_gradient = compiled.handler("input_gradient", _plain_input_gradient, float_results)
# (x, dy, winners) -> (dkernel, dbias)
_kernel_gradient = compiled.handler("kernel_gradient", _plain_kernel_gradient, float_results)


def _shaped(static: Static, *likes: Any) -> Static:
    """For a linear kernel whose results are shaped like these arrays, or like these unknown operands."""
    shapes = tuple((like.aval if ad.is_undefined_primal(like) else like).shape for like in likes)
    return static | {"shapes": shapes, "rectified": False}


def _moves(tangent: Any) -> bool:
    return type(tangent) is not ad.Zero


def _sum(terms: list[Array], like: Array) -> Any:
    return functools.reduce(lax.add, terms) if terms else ad.Zero(jax.typeof(like).to_tangent_aval())


def _tangent(y: Array, primals: Sequence[Any], tangents: Sequence[Any], winners: Any, static: Static) -> Any:
    (x, kernel), (dx, dkernel, dbias) = primals[:2], tangents[:3]
    dbias = dbias if _moves(dbias) else compiled.absent()
    terms = []
    if _moves(dx):
        terms += outputs.bind(dx, kernel, compiled.absent(), winners, **_shaped(static, y))
    if _moves(dkernel):
        terms += outputs.bind(x, dkernel, dbias, winners, **_shaped(static, y))
    elif dbias.size:
        terms.append(_unless_rectified(jnp.broadcast_to(dbias, y.shape), winners))
    return _sum(terms, y)


def _largest_jvp(primals: Sequence[Array], tangents: Sequence[Any], **static: Any) -> Any:
    shape, kept = static["shapes"]
    y, winners = largest.bind(*primals, **static | {"shapes": (shape, shape)})
    change = _tangent(y, primals, tangents, winners, static)
    winners = winners if kept == shape else compiled.absent(np.int8)
    return [y, winners], [change, _sum([], winners)]


def _outputs_jvp(primals: Sequence[Array], tangents: Sequence[Any], **static: Any) -> Any:
    (y,) = outputs.bind(*primals, **static)
    return [y], [_tangent(y, primals, tangents, primals[3], static)]


def _input_gradient_jvp(primals: Sequence[Array], tangents: Sequence[Any], **static: Any) -> Any:
    (dy, kernel, winners), (dx,) = primals[:3], input_gradient.bind(*primals, **static)
    pairs = [(tangents[0], kernel), (dy, tangents[1])]
    terms = [input_gradient.bind(*pair, winners, **static)[0] for pair in pairs if all(map(_moves, pair))]
    return [dx], [_sum(terms, dx)]


def _kernel_gradient_jvp(primals: Sequence[Array], tangents: Sequence[Any], **static: Any) -> Any:
    x, dy, winners = primals
    dkernel, dbias = _kernel_gradient.bind(*primals, **static)
    by_dy = _kernel_gradient.bind(x, tangents[1], winners, **static) if _moves(tangents[1]) else []
    terms = by_dy[:1]
    if _moves(tangents[0]):
        terms.append(
            _kernel_gradient.bind(tangents[0], dy, winners, **_shaped(static, dkernel, compiled.absent()))[0]
        )
    return [dkernel, dbias], [_sum(terms, dkernel), _sum(by_dy[1:], dbias)]


def _for_unknowns(operands: Sequence[Any], *cotangents: Any) -> list[Any]:
    """A transpose's result, from the cotangents of its first few operands."""
    padded = [*cotangents, *[None] * (len(operands) - len(cotangents))]
    return [
        c if ad.is_undefined_primal(operand) else None for c, operand in zip(padded, operands, strict=True)
    ]


def _outputs_transpose(cotangents: Sequence[Any], *operands: Any, **static: Any) -> list[Any]:
    (x, kernel, bias, winners), dy = operands[:4], ad.instantiate_zeros(cotangents[0])
    if ad.is_undefined_primal(kernel):
        weights = _kernel_gradient.bind(x, dy, winners, **_shaped(static, kernel, bias))
        return _for_unknowns(operands, None, *weights)
    dx = dbias = None
    if ad.is_undefined_primal(x):
        (dx,) = input_gradient.bind(dy, kernel, winners, **_shaped(static, x))
    if ad.is_undefined_primal(bias) and bias.aval.size:
        dbias = _unless_rectified(dy, winners).sum((0, 1, 2))
    return _for_unknowns(operands, dx, None, dbias)


def _input_gradient_transpose(cotangents: Sequence[Any], *operands: Any, **static: Any) -> list[Any]:
    (dy, kernel, winners), x = operands[:3], ad.instantiate_zeros(cotangents[0])
    if ad.is_undefined_primal(dy):
        return _for_unknowns(
            operands, *outputs.bind(x, kernel, compiled.absent(), winners, **_shaped(static, dy))
        )
    dkernel, _ = _kernel_gradient.bind(x, dy, winners, **_shaped(static, kernel, compiled.absent()))
    return _for_unknowns(operands, None, dkernel)


def _kernel_gradient_transpose(cotangents: Sequence[Any], *operands: Any, **static: Any) -> list[Any]:
    (x, dy, winners), (kernel, bias) = operands, map(ad.instantiate_zeros, cotangents)
    if ad.is_undefined_primal(dy):
        return _for_unknowns(operands, None, *outputs.bind(x, kernel, bias, winners, **_shaped(static, dy)))
    return _for_unknowns(operands, *input_gradient.bind(dy, kernel, winners, **_shaped(static, x)))


ad.primitive_jvps[largest] = _largest_jvp
ad.primitive_jvps[outputs] = _outputs_jvp
ad.primitive_jvps[input_gradient] = _input_gradient_jvp
ad.primitive_jvps[_kernel_gradient] = _kernel_gradient_jvp
ad.primitive_transposes[outputs] = _outputs_transpose
ad.primitive_transposes[input_gradient] = _input_gradient_transpose
ad.primitive_transposes[_kernel_gradient] = _kernel_gradient_transpose


def _instructions(kernel: Array) -> int:
    # A word holds two channels. A first layer's few would gain little, and its inputs are delicate.
    inputs, channels = kernel.shape[-2:]
    rounds = multiplies_in_bfloat16() and inputs > 4 and inputs % 2 == channels % 2 == 0
    return min(compiled.instructions(kernel.dtype), compiled.BFLOAT16 if rounds else compiled.AVX512)


def convolution(
    x: Array, kernel: Array, bias: Array | None, winners: Array | None, g: windows.Geometry
) -> tuple[Array, Array | None]:
    """The outputs and the winners of their pool, as `convolve` gives them."""
    shape = len(x), *g.output(x), kernel.shape[3]
    static = {
        "instructions": _instructions(kernel),
        "stride": g.stride,
        "padding": g.padding,
        "pool": g.pool,
        "rectified": g.rectified,
    }
    operands = x, kernel, compiled.absent() if bias is None else bias
    if g.rectified:
        return largest.bind(*operands, **static, shapes=(shape, (0,)))[0], None
    if g.pool > 1 and winners is None:
        y, found = largest.bind(*operands, **static, shapes=(shape, shape))
        return y, found
    given = compiled.absent(np.int8) if winners is None else winners.reshape(shape)
    return outputs.bind(*operands, given, **static, shapes=(shape,))[0], winners
