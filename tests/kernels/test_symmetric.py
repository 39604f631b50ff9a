import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import numpy as np
import pytest

from simplenn_jax.base.backend import Backend
from simplenn_jax.base.compiling import call
from simplenn_jax.kernels import compiled, symmetric
from tests.cases import error

SETS = compiled.INSTRUCTION_SETS[: min(compiled.best_instructions(), compiled.AVX512) + 1]


def everything(total, rows, others, shifts):
    gram = symmetric.add_gram(total, rows)
    factor = symmetric.cholesky(gram, shifts)
    return (
        symmetric.filled(gram),
        symmetric.row_products(rows, others),
        factor,
        symmetric.solved(factor, others[0]),
    )


@pytest.mark.parametrize("kernels", SETS)
@hypothesis.settings(max_examples=10)
@hypothesis.given(
    st.integers(1, 70), st.integers(1, 40), st.integers(1, 60), st.sampled_from([np.float32, np.float64])
)
@hypothesis.example(431, 140, 27, np.float64)
@hypothesis.example(801, 9, 2, np.float32)
def test_the_matrix_kernels_agree_with_numpy(kernels, size, count, columns, dtype):
    rng = np.random.default_rng(size)
    rows, others, shifts = (
        rng.normal(size=(count, size)),
        rng.normal(size=(columns, size)),
        rng.uniform(9, 99, size),
    )
    below = np.tril(rng.normal(size=(size, size)), -1)  # It must not count.
    arrays = [array.astype(dtype) for array in (np.eye(size) + below, rows, others, shifts)]
    gram = np.eye(size) + rows.T @ rows
    shifted = gram + np.diag(shifts)
    wanted = gram, rows @ others.T, np.linalg.cholesky(shifted).T, np.linalg.solve(shifted, others[0])
    found = call(everything, *arrays, backend=Backend("cpu", kernels=kernels))
    assert max(map(error, found, wanted)) < 200 * np.finfo(dtype).eps


@pytest.mark.parametrize("kernels", SETS)
def test_a_matrix_that_is_not_positive_definite_gives_nan(kernels):
    arrays = jnp.eye(30), jnp.ones((1, 30)), jnp.ones((1, 30)), jnp.zeros(30).at[17].set(-3)
    assert np.isnan(call(everything, *arrays, backend=Backend("cpu", kernels=kernels))[-1]).all()


@pytest.mark.skipif(bool(compiled.why_missing()), reason="the compiled kernels cannot run here")
def test_a_handler_refuses_matrices_that_do_not_fit():
    with pytest.raises(Exception, match="do not belong together"):
        np.asarray(symmetric.add_gram(jnp.eye(3), jnp.ones((2, 4))))
