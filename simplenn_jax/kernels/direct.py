"""A convolution with its max-pool as compiled kernels, which multiply directly and make no patch matrix.

For given winners, y . dy is linear in each of x, the kernel and dy. The three derivatives of that number
are the three bilinear kernels, so each one's transposes are the other two.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from simplenn_jax.base.backend import multiplies_in_bfloat16
from simplenn_jax.kernels import compiled, windows

WIDEST_POOL = 11


def _reference(
    x: Array, kernel: Array, winners: Array | None, stride: int, padding: int, pool: int, **_: Any
) -> Any:
    layout = "NHWC", "HWIO", "NHWC"
    y = lax.conv_general_dilated(
        x, kernel, [stride] * 2, [(padding, padding)] * 2, None, None, layout, precision="highest"
    )
    return (y, None) if pool == 1 else windows.pool(y, pool, pool, winners)


def _plain_outputs(x: Array, kernel: Array, winners: Array, **static: Any) -> list[Array]:
    return [_reference(x, kernel, winners, **static)[0]]


def _plain_input_gradient(dy: Array, kernel: Array, winners: Array, **static: Any) -> Sequence[Array]:
    _, pull = jax.vjp(
        lambda x: _plain_outputs(x, kernel, winners, **static), jnp.zeros(static["shape"], dy.dtype)
    )
    return list(pull([dy]))


def _plain_kernel_gradient(x: Array, dy: Array, winners: Array, **static: Any) -> Sequence[Array]:
    _, pull = jax.vjp(lambda k: _plain_outputs(x, k, winners, **static), jnp.zeros(static["shape"], dy.dtype))
    return list(pull([dy]))


def _result(first: Any, *_: Any, shape: tuple[int, ...], **static: Any) -> list[Any]:
    return [first.update(shape=shape, weak_type=False)]


def _result_and_winners(*operands: Any, **static: Any) -> list[Any]:
    (y,) = _result(*operands, **static)
    return [y, y.update(dtype=np.dtype(np.int8))]


_outputs = compiled.handler("outputs", _plain_outputs, _result)
_input_gradient = compiled.handler("input_gradient", _plain_input_gradient, _result)
_kernel_gradient = compiled.handler("kernel_gradient", _plain_kernel_gradient, _result)
_largest = compiled.handler("largest", functools.partial(_reference, winners=None), _result_and_winners)
_OPERANDS = {_outputs: ("x", "kernel"), _input_gradient: ("dy", "kernel"), _kernel_gradient: ("x", "dy")}
_GIVING = {"dy": _outputs, "x": _input_gradient, "kernel": _kernel_gradient}


def _tangent(primitive: Primitive, primals: Sequence[Array], tangents: Sequence[Any], static: Any) -> Any:
    left, right, winners = primals
    pairs = [(tangents[0], right), (left, tangents[1])]
    terms = [primitive.bind(*pair, winners, **static)[0] for pair in pairs if ad.Zero not in map(type, pair)]
    return functools.reduce(lax.add, terms)


def _define_rules(result: str, primitive: Primitive) -> None:
    def jvp(primals: Sequence[Array], tangents: Sequence[Any], **static: Any) -> Any:
        return primitive.bind(*primals, **static), [_tangent(primitive, primals, tangents, static)]

    def transpose(
        cotangents: Sequence[Any], left: Any, right: Any, winners: Array, **static: Any
    ) -> list[Any]:
        arrays = dict(zip(_OPERANDS[primitive], (left, right), strict=True))
        wanted = next(name for name, array in arrays.items() if ad.is_undefined_primal(array))
        static |= {"shape": arrays[wanted].aval.shape}
        arrays[result] = ad.instantiate_zeros(cotangents[0])
        (found,) = _GIVING[wanted].bind(
            *(arrays[name] for name in _OPERANDS[_GIVING[wanted]]), winners, **static
        )
        return [*(found if name == wanted else None for name in _OPERANDS[primitive]), None]

    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose


def _largest_jvp(primals: Sequence[Array], tangents: Sequence[Any], **static: Any) -> Any:
    y, winners = _largest.bind(*primals, **static)
    constant = ad.Zero(jax.typeof(winners).to_tangent_aval())
    return [y, winners], [_tangent(_outputs, (*primals, winners), tangents, static), constant]


for _name, _primitive in _GIVING.items():
    _define_rules(_name, _primitive)
ad.primitive_jvps[_largest] = _largest_jvp


def _instructions(kernel: Array) -> int:
    # A word holds two channels. A first layer's few would gain little, and its inputs are delicate.
    inputs, outputs = kernel.shape[-2:]
    rounds = multiplies_in_bfloat16() and inputs > 4 and inputs % 2 == outputs % 2 == 0
    return min(compiled.instructions(kernel.dtype), compiled.BFLOAT16 if rounds else compiled.AVX512)


def matmul(a: Array, b: Array, turned: bool = False) -> Array:
    """a @ b, or a @ b.T if `turned`, as a convolution of single pixels."""
    shape = 1, len(a), 1, b.shape[0 if turned else 1]
    static = {"instructions": _instructions(b), "stride": 1, "padding": 0, "pool": 1, "shape": shape}
    primitive = _input_gradient if turned else _outputs
    return primitive.bind(a[None, :, None], b[None, None], np.zeros(0, np.int8), **static)[0][0, :, 0]


def convolution(
    x: Array, kernel: Array, winners: Array | None, stride: int = 1, padding: int = 0, pool: int = 1
) -> tuple[Array, Array | None]:
    """The pooled outputs and their winners. Given `winners`, it uses those."""
    size, _, _, outputs = kernel.shape
    rows, columns = windows.window_counts(x.shape[1], x.shape[2], size, stride, padding)
    shape = len(x), rows // pool, columns // pool, outputs
    static = {
        "instructions": _instructions(kernel),
        "stride": stride,
        "padding": padding,
        "pool": pool,
        "shape": shape,
    }
    if pool > 1 and winners is None:
        y, found = _largest.bind(x, kernel, **static)
        return y, found
    given = np.zeros(0, np.int8) if winners is None else winners.reshape(shape)
    return _outputs.bind(x, kernel, given, **static)[0], winners
