"""A convolution that is joined with its normalisation, against the two apart."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import pytest

from simplenn_jax.base.backend import tracing_for
from simplenn_jax.kernels import blocks, direct, normalisation
from simplenn_jax.kernels.rewriting import rewritten
from simplenn_jax.kernels.windows import Geometry
from simplenn_jax.reports.hlo import read_operations
from tests.cases import error
from tests.kernels.sets import backend, each_set, needs_kernels, whole

pytestmark = pytest.mark.usefixtures("float32")


@pytest.fixture(autouse=True, scope="module")
def smallest_slices():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_LEAST_OUTPUTS", 1)
        patch.setattr(blocks, "_OUTPUTS_PER_WEIGHT", 0)
        yield


def layers(g, groups, activation, x, kernel, bias, scale):
    """Without groups, the statistics are fixed."""
    z, _ = direct.convolution(x, kernel, bias, None, g)
    fixed = None if groups else normalisation.Statistics(scale[None], 1 + scale[None] ** 2)
    rows = z.reshape(groups or 1, -1, z.shape[3])
    return normalisation.fused(rows, scale, -scale, epsilon=1e-5, activation=activation, fixed=fixed)


def with_gradients(function, *arrays):
    y, pull, statistics = jax.vjp(function, *arrays, has_aux=True)
    return y, statistics, pull(jnp.cos(y))


def joined(function):
    return lambda *arrays: rewritten(function, *arrays, repeats=False)(*arrays)


def count_blocks(function, *arrays):
    return str(jax.make_jaxpr(joined(function))(*arrays)).count("compiled_block")


SMALL = functools.partial(layers, Geometry(2, 1, 0, 2), 2, "gelu")
ARRAYS = whole(4, 5, 5, 2), whole(2, 2, 2, 6), whole(6), whole(6) + 0.5


@each_set
@hypothesis.settings(max_examples=8)
@hypothesis.given(
    g=st.builds(
        Geometry, st.integers(1, 3), st.integers(1, 2), st.integers(0, 1), st.integers(1, 2), st.just(False)
    ),
    sides=st.tuples(st.integers(6, 11), st.integers(6, 11)),
    channels=st.tuples(st.sampled_from([2, 6]), st.sampled_from([2, 18, 38])),
    groups=st.sampled_from([0, 2, 3]),
    activation=st.sampled_from([None, "relu", "gelu"]),
    keeps=st.booleans(),
)
@hypothesis.example(Geometry(3, 1, 1, 1), (13, 14), (10, 18), 3, "gelu", True)
@hypothesis.example(Geometry(3, 1, 1, 2), (7, 9), (6, 18), 0, "relu", False)
def test_a_block_gives_the_bits_of_its_parts(name, g, sides, channels, groups, activation, keeps):
    arrays = whole(6, *sides, channels[0]), whole(g.size, g.size, *channels), *whole(2, channels[1])
    function = functools.partial(layers, g, groups, activation)
    function = functools.partial(with_gradients, function) if keeps else function
    with tracing_for(backend(name)):
        assert count_blocks(function, *arrays) == 1
        assert error(jax.jit(joined(function))(*arrays), jax.jit(function)(*arrays)) == 0


@needs_kernels
def test_a_block_is_differentiated_mapped_and_exported_as_its_parts():
    def everything(function, x, *weights):
        both = jax.vmap(lambda x: function(x, *weights))(jnp.stack([x, -x]))
        return both, with_gradients(function, x, *weights)

    wanted = jax.jit(functools.partial(everything, SMALL))(*ARRAYS)
    assert error(jax.jit(functools.partial(everything, joined(SMALL)))(*ARRAYS), wanted) < 1e-5
    exported = jax.export.export(jax.jit(joined(lambda *arrays: SMALL(*arrays)[0])))(*ARRAYS)
    assert error(exported.call(*ARRAYS), wanted[1][0]) < 1e-5


@needs_kernels
def test_what_only_resembles_a_block_stays_apart():
    def normalised(rows):
        return normalisation.fused(rows, None, None, epsilon=1e-5, activation=None)[0]

    def after(use, rectified=False):
        g = Geometry(2, 1, 0, 2, rectified)
        return count_blocks(lambda x, kernel: use(*direct.convolution(x, kernel, None, None, g)), *ARRAYS[:2])

    assert after(lambda z, won: (normalised(z.reshape(2, -1, 6)), won + 1)) == 1
    assert after(lambda z, won: (won + 1, normalised(z.reshape(2, -1, 6)))) == 0
    assert after(lambda z, _: (z, normalised(z.reshape(2, -1, 6)))) == 0
    assert after(lambda z, _: normalised(z.reshape(2, -1, 3))) == 0
    assert after(lambda z, _: normalised(z.reshape(1, -1, 6))) == 0
    assert after(lambda z, _: normalised(jax.lax.reshape(z, (2, 8, 6), (1, 0, 2, 3)))) == 0
    assert after(lambda z, _: normalised(z.reshape(2, -1, 6)), rectified=True) == 0


@needs_kernels
def test_the_profile_counts_a_block_as_its_convolution():
    def flops(function):
        program = jax.jit(function).lower(*ARRAYS).compile()
        return sum(operation.flops for operation in read_operations(program.as_text()).values())

    assert flops(joined(SMALL)) == flops(SMALL) == 2 * 4 * 16 * 8 * 6


@needs_kernels
@pytest.mark.parametrize("slices", [0, 3, 4])
def test_a_block_refuses_slices_that_cut_an_image_or_a_group(slices, monkeypatch):
    monkeypatch.setattr(blocks, "_slices", lambda *_: slices)
    with pytest.raises(Exception, match="does not fit the slices"):
        jax.block_until_ready(joined(SMALL)(*ARRAYS))
