"""Self-attention. The compiled kernel gives the outputs alone, and derivatives take the JAX form."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.base.backend import multiplies_in_bfloat16
from simplenn_jax.kernels import compiled


def _plain(x: Array, **_: Any) -> list[Array]:
    queries, keys, values = jnp.unstack(x.transpose(2, 0, 3, 1, 4))
    scores = jnp.einsum("nhqd,nhkd->nhqk", queries / math.sqrt(x.shape[-1]), keys)
    return [(jax.nn.softmax(scores) @ values).swapaxes(1, 2)]


def _result(x: Any, **_: Any) -> list[Any]:
    return [x.update(shape=(*x.shape[:2], *x.shape[3:]), weak_type=False)]


_attention = compiled.handler("attention", _plain, _result)


def attention(x: Array) -> Array:
    """softmax(Q K' / sqrt(size)) V, from (images, tokens, 3, heads, size) to the same without the 3."""
    rounds = multiplies_in_bfloat16() and x.shape[-1] % 2 == 0
    instructions = min(compiled.instructions(x.dtype), compiled.BFLOAT16 if rounds else compiled.AVX512)
    (y,) = _attention.bind(x, instructions=instructions) if instructions else _plain(x)
    return y
