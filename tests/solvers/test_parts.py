"""CG, the line search and damping, and each way in which they can fail."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import simplenn_jax as snn
from simplenn_jax.base.compiling import executable
from simplenn_jax.kernels import vectors
from simplenn_jax.solvers.damping import adapt_damping
from simplenn_jax.solvers.line_search import MAX_HALVINGS, line_search
from tests.cases import error

DIAGONAL = jnp.geomspace(1, 1e3, 12)
ONES = jnp.ones(12)


def test_cg_solves_a_pytree_system():
    step, info = snn.cg(lambda v: {"a": DIAGONAL * v["a"], "b": 2 * v["b"]}, {"a": ONES, "b": 3.0}, xi=1e-12)
    assert error(step, {"a": 1 / DIAGONAL, "b": 1.5}) < 1e-10
    assert info.converged


@pytest.mark.parametrize("size", [1e-30, 1e-19, 1e25])
def test_cg_gives_the_same_solution_at_any_scale(size):
    diagonal = DIAGONAL.astype(jnp.float32)
    step, info = snn.cg(lambda v: diagonal * v, jnp.full(12, size, jnp.float32), xi=1e-5)
    assert (error(np.asarray(step, float) / size, 1 / DIAGONAL) < 1e-4, info.converged) == (True, True)


def test_cg_stops_at_its_limit():
    _, info = snn.cg(lambda v: DIAGONAL * v, ONES, xi=0, max_steps=3)
    assert (info.steps, info.converged) == (3, False)


def test_an_exact_preconditioner_takes_one_step():
    step, info = snn.cg(lambda v: DIAGONAL * v, ONES, xi=1e-9, preconditioner=lambda r: r / DIAGONAL)
    assert info.steps == 1
    assert error(step, 1 / DIAGONAL) < 1e-12


def test_cg_takes_no_step_for_a_zero_right_side():
    step, info = snn.cg(lambda v: v, 0 * ONES)
    assert (info.steps, step.any()) == (0, False)


def test_cg_ends_at_the_exact_solution_even_with_no_tolerance():
    step, info = snn.cg(lambda v: 2 * v, ONES, xi=0)
    assert (info.steps, step.tolist()) == (1, [0.5] * 12)


@pytest.mark.parametrize("factor", [0.0, -1.0, np.nan, np.inf])
def test_cg_returns_the_last_finite_iterate(factor):
    step, info = snn.cg(lambda v: factor * v, ONES)
    assert (info.steps, step.any(), info.converged) == (1, False, False)


def search(value, slope, hopeful):
    f, gradient = jax.value_and_grad(value)(jnp.zeros(()))
    return line_search(
        value, jax.value_and_grad(value), f, gradient, jnp.asarray(slope), 1e-4, jnp.bool_(hopeful)
    )


@pytest.mark.parametrize("hopeful", [False, True])
class TestLineSearch:
    def test_takes_a_full_step(self, hopeful):
        found = search(lambda a: (a - 2) ** 2, -4.0, hopeful)
        assert (found.alpha, found.f, found.trials, found.next_gradient) == (1, 1, 1, -2)

    def test_halves_until_f_falls(self, hopeful):
        found = search(lambda a: (a - 0.2) ** 2, -0.4, hopeful)
        assert (found.alpha, found.trials) == (0.25, 3)
        assert found.next_gradient == pytest.approx(0.1)

    @pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
    def test_a_value_that_is_not_finite_is_a_failed_trial(self, hopeful, bad):
        assert search(lambda a: jnp.where(a > 0.3, bad, -a), -1.0, hopeful).alpha == 0.25

    def test_gives_up_on_a_flat_function(self, hopeful):
        found = search(lambda a: 0 * a + 1, -1e-30, hopeful)
        assert (found.alpha, found.f, found.trials) == (0, 1, MAX_HALVINGS + 1)

    def test_does_not_try_an_ascent_direction(self, hopeful):
        found = search(lambda a: a, 1.0, hopeful)
        assert (found.alpha, found.trials) == (0, 0)


@pytest.mark.parametrize("ratio", [0.0, 1.0])
def test_damping_stays_finite_and_positive(ratio):
    last = jax.lax.fori_loop(0, 2000, lambda _, d: adapt_damping(d, ratio, False, 2 / 3, 1.5), jnp.float32(1))
    assert 0 < last**2 < np.inf


def test_damping_can_rise_from_zero_and_otherwise_stays_there():
    assert adapt_damping(jnp.zeros(()), 0.1, False, 2 / 3, 1.5) > 0
    assert adapt_damping(jnp.zeros(()), 0.0, True, 2 / 3, 1.0) > 0
    assert adapt_damping(jnp.zeros(()), 0.9, False, 2 / 3, 1.5) == 0


@pytest.mark.parametrize("number", [lambda tree: vectors.dot(tree, tree), vectors.largest])
def test_a_program_grows_linearly_with_the_leaves_that_one_number_scales(number):
    def lines(leaves):
        def scaled(tree):
            factor = number(tree)
            return [leaf / factor for leaf in tree]

        return executable(scaled, [np.ones(64)] * leaves).as_text().count("\n")

    assert lines(40) < 4.5 * lines(10)
