"""The exact GELU. On CPU, XLA takes ten times as long for its error function as the compiled kernel."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from simplenn_jax.kernels import compiled


def _plain(x: Array, slope: bool, **_: Any) -> list[Array]:
    share = 0.5 + 0.5 * lax.erf(x / math.sqrt(2))
    return [share + x * jnp.exp(-x * x / 2) / math.sqrt(2 * math.pi) if slope else x * share]


def _result(x: Any, **_: Any) -> list[Any]:
    return [x.update(weak_type=False)]


_values = compiled.handler("exact_gelu", _plain, _result, in_place=True)
_slopes = compiled.handler("exact_gelu", _plain, _result)


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], instructions: int, slope: bool) -> Any:
    (slopes,) = _slopes.bind(*primals, instructions=instructions, slope=True)
    return _values.bind(*primals, instructions=instructions, slope=slope), [slopes * tangents[0]]


ad.primitive_jvps[_values] = _jvp


def exact_gelu(x: Array) -> Array:
    instructions = compiled.instructions(x.dtype)
    (y,) = _values.bind(x, instructions=instructions, slope=False) if instructions else _plain(x, False)
    return y
