"""Attention and the exact GELU against NumPy, for each instruction set of this machine."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

from simplenn_jax.base.backend import Backend, tracing_for
from simplenn_jax.kernels import attention, compiled
from simplenn_jax.kernels.gelu import exact_gelu
from tests.cases import error

pytestmark = pytest.mark.usefixtures("float32")
SETS = compiled.INSTRUCTION_SETS[: compiled.best_instructions() + 1]
each_set = pytest.mark.parametrize("name", SETS)


def using(name):
    return tracing_for(Backend("cpu", bfloat16=name == "avx512bf16", kernels=name))


@each_set
@hypothesis.settings(max_examples=15)
@hypothesis.given(
    st.integers(1, 2), st.integers(1, 70), st.integers(1, 3), st.integers(1, 70), st.sampled_from([1, 8])
)
def test_attention(name, images, tokens, heads, size, spread):
    rng = np.random.default_rng(tokens)
    x = np.float32(spread * rng.integers(-2, 3, (images, tokens, 3, heads, size)))
    queries, keys, values = np.float64(x).transpose(2, 0, 3, 1, 4)
    wanted = (scipy.special.softmax(queries @ keys.mT / size**0.5, -1) @ values).swapaxes(1, 2)
    with using(name):
        found = attention.attention(x)
    assert np.abs(found - wanted).max() < spread * (1e-2 if name == "avx512bf16" else 1e-4)


@each_set
@pytest.mark.parametrize("count", [1, 17, 4001])
def test_the_exact_gelu_and_its_two_derivatives(name, count):
    x = np.float32(np.append(np.linspace(-14, 14, count - 1), 1e6))
    share, density = scipy.special.ndtr(np.float64(x)), scipy.stats.norm.pdf(np.float64(x))
    slope = jax.grad(lambda x: exact_gelu(x).sum())
    with using(name):
        found = exact_gelu(x), slope(x), jax.jvp(slope, (x,), (np.ones_like(x),))[1]
    for ours, wanted in zip(found, (x * share, share + x * density, (2 - x * x) * density), strict=True):
        np.testing.assert_allclose(ours, wanted, 1e-6, 2e-6)


@each_set
def test_a_nan_gets_through_and_attention_has_a_gradient(name):
    x = jnp.asarray(np.random.default_rng(0).normal(size=(1, 5, 3, 1, 4)), np.float32)

    def gradient(name):
        with using(name):
            return jax.grad(lambda x: jnp.sin(attention.attention(x)).sum())(x)

    assert error(gradient(name), gradient("xla")) < 1e-5
    with using(name):
        assert np.isnan(exact_gelu(x.at[0, 2].set(np.nan))[0, 2]).all()
        assert np.isnan(attention.attention(x.at[0, 2, 1, 0, 0].set(np.nan))).all()


@pytest.mark.skipif("avx512bf16" not in SETS, reason="only bfloat16 pairs its channels")
def test_the_handler_refuses_an_odd_size():
    with pytest.raises(Exception, match="odd number"):
        np.asarray(attention._attention.bind(np.ones((1, 2, 3, 1, 3), np.float32), instructions=3)[0])
