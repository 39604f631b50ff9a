"""Batch normalisation of (groups, rows, channels), with its scale, bias and activation."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from simplenn_jax.kernels import compiled
from simplenn_jax.kernels.linear import column_sums, computed_once, repeated_rows

# In the order of `Activation` in native/kernels.h.
_ACTIVATIONS = {None: lambda y: y, "relu": jax.nn.relu, "gelu": jax.nn.gelu}


def _in_jax(rows: Array, epsilon: Any) -> tuple[Array, Array]:
    rows, count = computed_once(rows), rows.shape[1]
    mean = column_sums(rows) / count
    centred = rows - repeated_rows(mean, count)
    variance = column_sums(centred * centred) / count
    normal = centred * repeated_rows(lax.rsqrt(variance + epsilon), count)
    return normal, jnp.stack([mean[:, 0], variance[:, 0]])


def _plain(x: Array, scale: Array, bias: Array, epsilon: Any, activation: int, **_: Any) -> list[Array]:
    normal, statistics = _in_jax(x, epsilon)
    y = normal * scale[None, None] + bias[None, None]
    return [list(_ACTIVATIONS.values())[activation](y), statistics]


def _plain_tangent(
    x: Array, scale: Array, bias: Array, _: Array, *tangents: Array, **static: Any
) -> list[Array]:
    return [jax.jvp(lambda *primals: _plain(*primals, **static)[0], (x, scale, bias), tangents)[1]]


def _plain_cotangent(x: Array, scale: Array, bias: Array, _: Array, dy: Array, **static: Any) -> list[Array]:
    return list(jax.vjp(lambda *primals: _plain(*primals, **static)[0], x, scale, bias)[1](dy))


_normalised = compiled.handler(
    "normalised", _plain, lambda x, *_, **__: [x, x.update(shape=(2, *x.shape[::2]))]
)
# These two take x, the scale, the bias and the statistics, and are linear in what follows.
_tangent = compiled.handler("normalised_tangent", _plain_tangent, lambda x, *_, **__: [x])
_cotangent = compiled.handler("normalised_cotangent", _plain_cotangent, lambda *operands, **_: operands[:3])


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **static: Any) -> Any:
    y, statistics = _normalised.bind(*primals, **static)
    (change,) = _tangent.bind(*primals, statistics, *map(ad.instantiate_zeros, tangents), **static)
    return [y, statistics], [change, ad.Zero(jax.typeof(statistics).to_tangent_aval())]


def _transposed_by(other: Any) -> Any:
    def rule(cotangents: Sequence[Any], *operands: Any, **static: Any) -> list[Any]:
        found = other.bind(*operands[:4], *map(ad.instantiate_zeros, cotangents), **static)
        pairs = zip(found, operands[4:], strict=True)
        return [
            *[None] * 4,
            *(result if ad.is_undefined_primal(linear) else None for result, linear in pairs),
        ]

    return rule


ad.primitive_jvps[_normalised] = _jvp
ad.primitive_transposes[_tangent] = _transposed_by(_cotangent)
ad.primitive_transposes[_cotangent] = _transposed_by(_tangent)


def has_fused_form(rows: Array) -> bool:
    return compiled.instructions(rows.dtype) != compiled.NONE


def fused(
    rows: Array, scale: Array | None, bias: Array | None, epsilon: float, activation: str | None
) -> tuple[Array, Array]:
    """The outputs; and (2, groups, channels), the means and the variances, which have no derivative."""
    scale = jnp.ones(rows.shape[2], rows.dtype) if scale is None else scale
    bias = jnp.zeros(rows.shape[2], rows.dtype) if bias is None else bias
    static = {
        "instructions": compiled.instructions(rows.dtype),
        "epsilon": np.float32(epsilon),
        "activation": list(_ACTIVATIONS).index(activation),
    }
    y, statistics = _normalised.bind(rows, scale, bias, **static)
    return y, statistics


def normalised(rows: Array, epsilon: float) -> tuple[Array, Array]:
    """`fused` without a scale, a bias or an activation, on any platform."""
    return fused(rows, None, None, epsilon, None) if has_fused_form(rows) else _in_jax(rows, epsilon)
