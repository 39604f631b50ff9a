"""Orthogonalising a matrix by Newton and Schulz's rounds, which need only matrix products."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.base.backend import for_cpu, multiplies_in_bfloat16
from simplenn_jax.kernels import compiled
from simplenn_jax.kernels.linear import matmul
from simplenn_jax.kernels.vectors import norm


class Rounds(NamedTuple):
    quintic: tuple[float, float, float]  # A round maps each singular value s to a s + b s^3 + c s^5.
    rounds: int
    widest: int  # Where both sides are wider, blocks along the shorter one are treated apart.


def unit(a: Array) -> Array:
    return a / jnp.maximum(norm(a), jnp.finfo(a.dtype).tiny)


def _plain(matrix: Array, quintic: tuple[float, ...], rounds: int, widest: int, **_: Any) -> list[Array]:
    (a, b, c), bfloat16 = quintic, multiplies_in_bfloat16()

    def one_round(_: Array, x: Array) -> Array:
        gram = matmul(x, x, bfloat16, turned=True)
        return a * x + matmul(b * gram + c * matmul(gram, gram, bfloat16), x, bfloat16)

    tall = len(matrix) > matrix.shape[1]
    rows = matrix.T if tall else matrix
    blocks = -(-len(rows) // widest)
    x = jax.vmap(unit)(jnp.pad(rows, [(0, -len(rows) % blocks), (0, 0)]).reshape(blocks, -1, rows.shape[1]))
    x = lax.fori_loop(0, rounds, one_round, x, unroll=not for_cpu())
    x = x.reshape(-1, rows.shape[1])[: len(rows)]
    return [unit(x.T if tall else x)]


_orthogonalised = compiled.handler("orthogonalised", _plain, lambda matrix, **_: [matrix])


def newton_schulz(matrix: Array, how: Rounds) -> Array:
    """Of norm 1. Each block is brought to the norm 1 before the first round."""
    most = compiled.BFLOAT16 if multiplies_in_bfloat16() else compiled.AVX512
    if instructions := min(compiled.instructions(matrix.dtype), most):
        return _orthogonalised.bind(matrix, instructions=instructions, **how._asdict())[0]
    return _plain(matrix, *how)[0]
