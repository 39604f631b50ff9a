"""The compiled sums along vectors, and the orthogonalisation, against NumPy in float64."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

from simplenn_jax.base.compiling import call
from simplenn_jax.kernels import orthogonal, vectors
from tests.cases import error
from tests.kernels.sets import backend, each_set, needs_kernels, whole

pytestmark = pytest.mark.usefixtures("float32")
HOW = orthogonal.Rounds((3.4445, -4.775, 2.0315), rounds=3, widest=24)


@each_set
@hypothesis.settings(max_examples=8)
@hypothesis.given(st.integers(1, 13), st.integers(1, 3), st.sampled_from([1, 7, 16, 45, 1030, 2100]))
def test_sums_along_vectors(name, rows, matrices, length):
    stacks, v, u = whole(2, rows, matrices, length), whole(matrices, length), whole(matrices, rows)

    def everything(stacks, v, u):
        times = functools.partial(vectors.stack_times, stacks, np.int32(1))
        both = vectors.dot([stacks[0], v, v[:0]], [stacks[1], v, v[:0]])
        return times(v), times(u, turned=True), *jax.linear_transpose(times, v)(u), both

    combined = np.einsum("bk,kbp->bp", u, stacks[1])
    wanted = np.einsum("kbp,bp->bk", stacks[1], v), combined, combined, np.vdot(*stacks) + np.vdot(v, v)
    for ours, theirs in zip(call(everything, stacks, v, u, backend=backend(name)), wanted, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@needs_kernels
def test_a_long_dot_product_keeps_its_digits():
    tenths = np.full(3_000_000, 0.1, np.float32)
    assert vectors.dot(tenths, tenths) == pytest.approx(30_000, rel=2e-6)


@needs_kernels
def test_a_stack_that_is_not_there_is_refused():
    with pytest.raises(Exception, match="not there"):
        np.asarray(vectors.stack_times(whole(2, 1, 1, 3), np.int32(2), whole(1, 3)))


def by_singular_values(matrix):
    wide = matrix.T if len(matrix) > matrix.shape[1] else matrix
    each, blocks = -(-len(wide) // -(-len(wide) // HOW.widest)), []
    for first in range(0, len(wide), each):
        block = np.float64(wide[first : first + each])
        u, s, vt = np.linalg.svd(block / np.linalg.norm(block), full_matrices=False)
        for _ in range(HOW.rounds):
            s = np.dot(HOW.quintic, [s, s**3, s**5])
        blocks.append(u * s @ vt)
    result = np.concatenate(blocks) / np.linalg.norm(np.concatenate(blocks))
    return result if wide is matrix else result.T


@each_set
@hypothesis.settings(max_examples=10)
@hypothesis.given(*[st.sampled_from([1, 3, 16, 25, 53, 300])] * 2, st.sampled_from([1e-12, 1, 1e9]))
@hypothesis.example(531, 49, 1)
def test_orthogonalising(name, rows, columns, scale):
    rng = np.random.default_rng([rows, columns])
    # Like a gradient, it has a few strong directions.
    matrix = rng.normal(size=(rows, 2)) @ rng.normal(size=(2, columns)) + 0.3 * rng.normal(
        size=(rows, columns)
    )
    matrix = np.float32(scale * matrix)

    def with_zeros_and_nan(matrix):
        cases = matrix, 0 * matrix, matrix.at[-1, -1].set(np.nan)
        return [orthogonal.newton_schulz(case, HOW) for case in cases]

    found, zeros, spoilt = call(with_zeros_and_nan, matrix, backend=backend(name))
    assert error(found, by_singular_values(matrix)) < (0.03 if name == "avx512bf16" else 1e-4)
    assert not zeros.any()
    assert np.isnan(spoilt).all()
