import jax
import jax.numpy as jnp
import numpy as np
import pytest

from simplenn_jax.kernels.linear import (
    batched_product,
    column_sums,
    linear_map,
    repeated_rows,
    summed,
    transposed_once,
)
from tests.cases import error

MATRIX = np.random.default_rng(0).normal(size=(3, 5))
ROWS = np.random.default_rng(1).normal(size=(5, 4))


def forward(x):
    return MATRIX @ x


def backward(y):
    return MATRIX.T @ y


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jax.jit,
        jax.jacfwd,
        jax.jacrev,
        jax.hessian,
        lambda f: jax.jacrev(jax.jacrev(f)),
        lambda f: jax.grad(lambda x: jax.vmap(f, 1)(x[:, None] * ROWS).sum()),
    ],
)
def test_transformations_enter_a_linear_map(transform):
    ours = transform(lambda x: jnp.sin(transposed_once(linear_map(forward, backward, x**2))))
    plain = transform(lambda x: jnp.sin(forward(x**2)))
    assert error(ours(ROWS[:, 0]), plain(ROWS[:, 0])) < 1e-12


def test_the_transpose_is_the_one_given():
    slope = jax.grad(lambda x: linear_map(forward, lambda y: 2 * backward(y), x).sum())(ROWS[:, 0])
    assert error(slope, 2 * MATRIX.sum(0)) < 1e-12


@pytest.mark.parametrize("transform", [jax.jit, jax.jacfwd, jax.jacrev, jax.hessian])
@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (lambda a: batched_product(a, a.mT**2), lambda a: a @ a.mT**2),
        (summed, lambda a: a.sum(0)),
        (lambda a: a * repeated_rows(column_sums(a), 2), lambda a: a * a.sum(1, keepdims=True)),
    ],
)
def test_the_fast_forms_equal_the_plain_ones(transform, ours, plain):
    a = np.random.default_rng(0).normal(size=(2, 2, 3))
    assert error(*(transform(lambda a, f=f: jnp.sin(f(a)))(a) for f in (ours, plain))) < 1e-12
