"""Conjugate gradients on pytrees."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from simplenn_jax.base.backend import fixed_numerics
from simplenn_jax.base.trees import PyTree
from simplenn_jax.kernels.vectors import dot, largest


class CGInfo(NamedTuple):
    """The number of products, the recurrence's residual b - A s, and whether it met the tolerance."""

    steps: Array
    residual: PyTree
    converged: Array


class _Iterate(NamedTuple):
    solution: PyTree
    residual: PyTree
    direction: PyTree
    rho: Array
    steps: Array
    converged: Array
    broken: Array


def _scaled(a: Array, exponent: Array) -> Array:
    return a * jnp.ldexp(
        jnp.ones((), a.dtype),
        jnp.clip(exponent, jnp.finfo(a.dtype).minexp + 1, jnp.finfo(a.dtype).maxexp - 3),
    )


def cg(
    matvec: Callable[[PyTree], PyTree],
    b: PyTree,
    xi: float | Array = 0.1,
    max_steps: int | Array = 250,
    preconditioner: Callable[[PyTree], PyTree] | None = None,
) -> tuple[PyTree, CGInfo]:
    """Solve A s = b from s = 0, until ||b - A s|| <= xi ||b|| or for `max_steps` products.

    `preconditioner` approximates r -> A^-1 r. A direction without positive curvature, or a value that
    is not finite, ends the solve with the iterate before it.
    """
    solve = preconditioner or (lambda r: r)

    def update(now: _Iterate) -> _Iterate:
        z = solve(now.residual)
        rho = dot(now.residual, z)
        direction = optax.tree.add_scale(z, rho / now.rho, now.direction)
        product = matvec(direction)
        curvature = dot(direction, product)
        solution = optax.tree.add_scale(now.solution, rho / curvature, direction)
        residual = optax.tree.add_scale(now.residual, -rho / curvature, product)
        norm = jnp.sqrt(dot(residual, residual))
        sound = (curvature > 0) & (rho > 0) & jnp.isfinite(norm) & jnp.isfinite(largest(solution))
        solution, residual = optax.tree.where(sound, (solution, residual), (now.solution, now.residual))
        return _Iterate(
            solution, residual, direction, rho, now.steps + 1, sound & (norm <= xi * size), ~sound
        )

    with fixed_numerics(), jax.named_scope("CG"):
        b = jax.tree.map(jnp.asarray, b)
        # Squares of a tiny or huge b would leave the range of floats. A power of two changes no digit.
        exponent = jnp.frexp(largest(b))[1]
        b = jax.tree.map(lambda leaf: _scaled(leaf, -exponent), b)
        size, zero = jnp.sqrt(dot(b, b)), optax.tree.zeros_like(b)
        first = _Iterate(zero, b, zero, jnp.ones_like(size), jnp.int32(0), size == 0, jnp.bool_(False))
        last = lax.while_loop(
            lambda now: ~now.converged & ~now.broken & (now.steps < max_steps), update, first
        )
        solution, residual = jax.tree.map(
            lambda leaf: _scaled(leaf, exponent), (last.solution, last.residual)
        )
    return solution, CGInfo(last.steps, residual, last.converged)
