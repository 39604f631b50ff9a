"""The compiled normalisation and max-pool against plain JAX, for each instruction set of this machine."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from simplenn_jax.base.compiling import call
from simplenn_jax.kernels import normalisation, pooling
from tests.cases import error
from tests.kernels.sets import backend, each_set, whole

pytestmark = pytest.mark.usefixtures("float32")


@each_set
@hypothesis.settings(max_examples=12)
@hypothesis.given(
    st.integers(1, 3),
    st.integers(4, 150),
    st.integers(1, 40),
    st.sampled_from([None, "relu", "gelu"]),
    st.booleans(),
)
@hypothesis.example(2, 70, 21, "gelu", False)
@hypothesis.example(1, 70, 21, "relu", True)
def test_a_normalisation_and_its_derivatives(name, groups, rows, channels, activation, is_fixed):
    rng = np.random.default_rng(rows)
    x, dx = np.float32(rng.normal(50, 1, (2, groups, rows, channels)))
    scale, bias, dscale, dbias = np.float32(rng.normal(size=(4, channels)))
    fixed = normalisation.Statistics(x[:, 0], x[:, 1] / 20) if is_fixed else None

    def plain(x, scale, bias):
        means, variances = [each.astype(x.dtype) for each in fixed] if fixed else (x.mean(1), x.var(1))
        normal = (x - means[:, None]) / jnp.sqrt(variances[:, None] + 1e-5)
        y = normal * scale[None, None] + bias[None, None]
        return getattr(jax.nn, activation)(y) if activation else y, (means, variances)

    def everything(function, x, scale, bias, dx, dscale, dbias):
        y, push, statistics = jax.linearize(function, x, scale, bias, has_aux=True)
        return y, statistics, push(dx, dscale, dbias), jax.linear_transpose(push, x, scale, bias)(dx)

    arrays = x, scale, bias, dx - 50, dscale, dbias
    fused = functools.partial(normalisation.fused, epsilon=1e-5, activation=activation, fixed=fixed)
    ours = call(functools.partial(everything, fused), *arrays, backend=backend(name))
    with jax.enable_x64(True):
        wanted = jax.jit(functools.partial(everything, plain))(*map(np.float64, arrays))
    assert max(map(error, ours, wanted)) < 1e-4


def obvious_pool(x, size, stride, padding, shape):
    """For each output, the place in the flat x of the first largest entry, going down the columns."""
    places = np.arange(x.size).reshape(x.shape)
    found = np.zeros(shape, int)
    for row, column in np.ndindex(shape[1:3]):
        down, across = (
            slice(max(i * stride - padding, 0), i * stride - padding + size) for i in (row, column)
        )
        entries = places[:, down, across].swapaxes(1, 2).reshape(len(x), -1, x.shape[3])
        found[:, row, column] = np.take_along_axis(entries, x.ravel()[entries].argmax(1)[:, None], 1)[:, 0]
    return found


@each_set
@hypothesis.settings(max_examples=12)
@hypothesis.given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 7, 16, 35])),
    size=st.integers(1, 4),
    stride=st.integers(1, 4),
    padding=st.integers(0, 2),
)
@hypothesis.example(shape=(2, 8, 7, 20), size=3, stride=2, padding=1)
def test_a_max_pool_and_its_derivatives(name, shape, size, stride, padding):
    hypothesis.assume(padding < size <= min(shape[1:3]) + 2 * padding)
    x = whole(*shape) - 3  # A padding of zeros would win.
    dx = np.arange(x.size, dtype=np.float32).reshape(shape)

    def everything(x):
        y, push = jax.linearize(lambda x: pooling.padded_maxpooling(x, size, stride, padding), x)
        return y, push(dx), *jax.linear_transpose(push, x)(whole(*y.shape))

    y, change, gradient = call(everything, x, backend=backend(name))
    places = obvious_pool(x, size, stride, padding, y.shape)
    np.testing.assert_array_equal(y, x.ravel()[places])
    np.testing.assert_array_equal(change, places)
    np.testing.assert_array_equal(
        gradient.ravel(), np.bincount(places.ravel(), whole(*y.shape).ravel(), x.size)
    )
