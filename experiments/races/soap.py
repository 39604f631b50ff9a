"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of Shampoo's two factors, as an optax transformation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

BETA, PERIOD = 0.95, 20


class Matrix(NamedTuple):
    momentum: Array
    squares: Array  # In the eigenbasis.
    factors: tuple[Array, Array]
    bases: tuple[Array, Array]


def _start(weight: Array) -> Matrix:
    zeros = jnp.zeros_like(weight).reshape(-1, weight.shape[-1])
    eyes = jnp.eye(zeros.shape[0]), jnp.eye(zeros.shape[1])
    return Matrix(zeros, zeros, optax.tree.zeros_like(eyes), eyes)


def _refreshed(state: Matrix) -> Matrix:
    """One round of power iteration on each side, with the directions sorted by their eigenvalues."""
    bases, squares = [], state.squares
    for axis, (factor, basis) in enumerate(zip(state.factors, state.bases, strict=True)):
        image = factor @ basis
        order = jnp.argsort(-(basis * image).sum(0))
        bases.append(jnp.linalg.qr(image[:, order])[0])
        squares = jnp.take(squares, order, axis)
    return state._replace(squares=squares, bases=tuple(bases))


def _update(count: Array, gradient: Array, state: Matrix) -> tuple[Array, Matrix]:
    g = gradient.reshape(state.momentum.shape)
    factors = optax.tree.update_moment((g @ g.T, g.T @ g), state.factors, BETA, 1)
    due = (count % PERIOD == 0) | (count <= 2)
    state = lax.cond(due, _refreshed, lambda same: same, state._replace(factors=factors))
    left, right = state.bases
    momentum = BETA * state.momentum + (1 - BETA) * g
    squares = BETA * state.squares + (1 - BETA) * (left.T @ g @ right) ** 2
    step = left.T @ momentum @ right / (jnp.sqrt(squares * (1 - BETA**count)) + 1e-8)
    return (left @ step @ right.T).reshape(gradient.shape), state._replace(momentum=momentum, squares=squares)


def scale_by_soap() -> optax.GradientTransformation:
    """For weights of two or more axes, of which the last is the outputs'."""

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        (leaves, tree), count = jax.tree.flatten(gradients), state[0] + 1
        steps, matrices = zip(
            *(_update(count, g, m) for g, m in zip(leaves, state[1], strict=True)), strict=True
        )
        return tree.unflatten(steps), (count, matrices)

    return optax.GradientTransformation(
        lambda params: (jnp.int32(0), tuple(map(_start, jax.tree.leaves(params)))), update
    )
