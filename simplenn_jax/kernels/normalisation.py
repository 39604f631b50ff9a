"""Batch normalisation of (groups, rows, channels), with its scale, bias and activation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from simplenn_jax.kernels import compiled
from simplenn_jax.kernels.linear import column_sums, computed_once, repeated_rows

# In the order of `Activation` in native/kernels.h.
_ACTIVATIONS = {None: lambda y: y, "relu": jax.nn.relu, "gelu": jax.nn.gelu}


class Statistics(NamedTuple):
    """Each is (groups, channels). No derivative passes through them as results or as arguments."""

    means: Array
    variances: Array


def _in_jax(rows: Array, epsilon: Any, fixed: Statistics | None) -> tuple[Array, Statistics]:
    if fixed is not None:
        means, variances = lax.stop_gradient(fixed)
        return (rows - means[:, None]) * lax.rsqrt(variances + epsilon)[:, None], fixed
    rows, count = computed_once(rows), rows.shape[1]
    mean = column_sums(rows) / count
    centred = rows - repeated_rows(mean, count)
    variance = column_sums(centred * centred) / count
    normal = centred * repeated_rows(lax.rsqrt(variance + epsilon), count)
    return normal, Statistics(mean[:, 0], variance[:, 0])


def _plain(x: Array, scale: Array, bias: Array, *statistics: Array, **static: Any) -> list[Array]:
    fixed = Statistics(*statistics) if static["fixed"] else None
    normal, found = _in_jax(x, static["epsilon"], fixed)
    y = list(_ACTIVATIONS.values())[static["activation"]](normal * scale[None, None] + bias[None, None])
    return [y] if static["fixed"] else [y, *found]


def _plain_tangent(*operands: Array, **static: Any) -> list[Array]:
    primals, statistics, tangents = operands[:3], operands[3:5], operands[5:]
    return [jax.jvp(lambda *moving: _plain(*moving, *statistics, **static)[0], primals, tangents)[1]]


def _plain_cotangent(*operands: Array, **static: Any) -> Sequence[Array]:
    primals, statistics, dy = operands[:3], operands[3:5], operands[5]
    return jax.vjp(lambda *moving: _plain(*moving, *statistics, **static)[0], *primals)[1](dy)


def _like_x(x: Any, *_: Any, **static: Any) -> list[Any]:
    return [x]


# (x, scale, bias) -> (y, means, variances)
measuring = compiled.handler(
    "normalised", _plain, lambda x, *_, **__: [x, *[x.update(shape=x.shape[::2])] * 2]
)
# (x, scale, bias, means, variances) -> y
by_statistics = compiled.handler("normalised_by", _plain, _like_x)
# These two take the same five, and are linear in what follows.
_tangent = compiled.handler("normalised_tangent", _plain_tangent, _like_x)
_cotangent = compiled.handler("normalised_cotangent", _plain_cotangent, lambda *operands, **_: operands[:3])


def _measuring_jvp(primals: Sequence[Array], tangents: Sequence[Any], **static: Any) -> Any:
    y, *statistics = measuring.bind(*primals, **static)
    (change,) = _tangent.bind(*primals, *statistics, *map(ad.instantiate_zeros, tangents), **static)
    return [y, *statistics], [change, *(ad.Zero(jax.typeof(each).to_tangent_aval()) for each in statistics)]


def _by_statistics_jvp(primals: Sequence[Array], tangents: Sequence[Any], **static: Any) -> Any:
    changes = map(ad.instantiate_zeros, tangents[:3])
    return by_statistics.bind(*primals, **static), _tangent.bind(*primals, *changes, **static)


def _transposed_by(other: Any) -> Any:
    def rule(cotangents: Sequence[Any], *operands: Any, **static: Any) -> list[Any]:
        found = other.bind(*operands[:5], *map(ad.instantiate_zeros, cotangents), **static)
        pairs = zip(found, operands[5:], strict=True)
        return [
            *[None] * 5,
            *(result if ad.is_undefined_primal(linear) else None for result, linear in pairs),
        ]

    return rule


ad.primitive_jvps[measuring] = _measuring_jvp
ad.primitive_jvps[by_statistics] = _by_statistics_jvp
ad.primitive_transposes[_tangent] = _transposed_by(_cotangent)
ad.primitive_transposes[_cotangent] = _transposed_by(_tangent)


def has_fused_form(rows: Array) -> bool:
    return compiled.instructions(rows.dtype) != compiled.NONE and rows.size > 0


def fused(
    rows: Array,
    scale: Array | None,
    bias: Array | None,
    epsilon: float,
    activation: str | None,
    fixed: Statistics | None = None,
) -> tuple[Array, Statistics]:
    """The outputs, and the statistics that it took: the `fixed` ones, or else those of the rows."""
    ones = np.ones(rows.shape[2], rows.dtype)
    operands = rows, ones if scale is None else scale, 0 * ones if bias is None else bias
    static = {
        "instructions": compiled.instructions(rows.dtype),
        "epsilon": np.float32(epsilon),
        "activation": list(_ACTIVATIONS).index(activation),
        "fixed": fixed is not None,
    }
    if fixed is not None:
        return by_statistics.bind(*operands, *lax.stop_gradient(fixed), **static)[0], fixed
    y, *statistics = measuring.bind(*operands, **static)
    return y, Statistics(*statistics)


def normalised(rows: Array, epsilon: float, fixed: Statistics | None = None) -> tuple[Array, Statistics]:
    """`fused` without a scale, a bias or an activation, on any platform."""
    if fixed is None and has_fused_form(rows):
        return fused(rows, None, None, epsilon, None)
    return _in_jax(rows, epsilon, fixed)
