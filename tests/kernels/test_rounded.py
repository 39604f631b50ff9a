"""The bfloat16 kernels. Small whole numbers are exact in bfloat16, so they must match XLA's to the bit."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from simplenn_jax.base.backend import multiplying
from simplenn_jax.base.compiling import executable
from simplenn_jax.kernels import rounded
from simplenn_jax.kernels.linear import product
from simplenn_jax.recipes.speed import has_bfloat16_hardware


def whole(*shape):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float32)


def plain(x, kernel, padding):
    return lax.conv_general_dilated(
        x, kernel, (1, 1), [(padding,) * 2] * 2, None, None, ("NHWC", "HWIO", "NHWC")
    )


@functools.partial(jax.jit, static_argnums=0)
def everything(function, a, b):
    """The value, both derivatives, the derivatives of those, and a batch of values."""
    y, pull = jax.vjp(function, a, b)
    cotangent = whole(*y.shape)
    second = jax.vjp(lambda a, b, c: jax.vjp(function, a, b)[1](c), a, b, cotangent)[1]((a, b))
    return y, pull(cotangent), second, jax.vmap(function, (None, 1))(a, jnp.stack([b, -b], 1))


@hypothesis.settings(max_examples=8)
@hypothesis.given(*[st.integers(1, 4)] * 5, st.integers(0, 3))
@hypothesis.example(4, 3, 2, 3, 3, 1)
@hypothesis.example(3, 4, 3, 2, 1, 2)
def test_the_convolution_and_its_derivatives_are_xlas(rows, columns, inputs, outputs, size, padding):
    hypothesis.assume(min(rows, columns) + 2 * padding >= size)
    x, kernel = whole(2, rows, columns, inputs), whole(size, size, inputs, outputs)
    ours, theirs = (
        everything(functools.partial(f, padding=padding), x, kernel) for f in (rounded.convolution, plain)
    )
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def test_a_product_rounds_its_operands_only_when_asked():
    a, b = whole(3, 4), whole(4, 5)
    with multiplying(True):
        jax.tree.map(np.testing.assert_array_equal, everything(product, a, b), everything(jnp.matmul, a, b))
        assert (product(a * np.float32(1 + 2**-10), b) == a @ b).all()
    assert (product(a * np.float32(1 + 2**-10), b) != a @ b).any()


@pytest.mark.parametrize("outputs", [16, 64])
def test_the_patches_are_never_widened(float32, outputs):
    def gradients(x, kernel):
        y, pull = jax.vjp(functools.partial(rounded.convolution, padding=1), x, kernel)
        return pull(y)

    text = executable(gradients, whole(8, 8, 8, 32), whole(3, 3, 32, outputs)).as_text()
    entry = text[text.index("ENTRY") :]
    if "ynn_fusion" not in entry or not has_bfloat16_hardware():
        pytest.skip("this processor has no fast bfloat16 products")
    assert not any(f"f32[512,{9 * width}]" in entry for width in (32, outputs))
