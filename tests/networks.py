"""Networks that many tests share: one of every layer, and random ones."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp

import simplenn_jax as snn
from simplenn_jax.models.network.layers.activations import ExactGelu
from simplenn_jax.models.network.layers.normalisation import LayerNorm
from simplenn_jax.models.network.layers.transformer import Attention, ClassToken, Patches, Tokens

convs = st.builds(snn.Conv, st.sampled_from([2, 6]), st.integers(1, 4), st.integers(1, 3), st.integers(0, 2))
windows = st.tuples(st.integers(1, 3), st.none() | st.integers(1, 3))
blocks = st.one_of(
    st.tuples(convs, st.just(snn.Relu()), st.builds(snn.MaxPool, st.integers(1, 3))),
    st.tuples(
        convs, st.sampled_from([snn.Tanh(), snn.Gelu(), snn.Sigmoid(), snn.GroupNorm(2), snn.Dropout(0.3)])
    ),
    st.tuples(windows.map(lambda w: snn.MaxPool(*w)) | windows.map(lambda w: snn.AvgPool(*w))),
    st.tuples(
        st.builds(
            snn.LocalResponseNorm,
            st.integers(1, 4),
            st.just(0.5),
            region=st.sampled_from(["across", "within"]),
        )
    ),
    st.tuples(
        st.builds(
            snn.Residual,
            st.tuples(st.builds(snn.Conv, st.just(2), st.just(3), st.integers(1, 2), st.just(1))),
        )
    ),
)
heads = st.sampled_from(
    [
        (snn.Dense(2),),
        (snn.Dense(4), snn.Relu(), snn.Dense(3), snn.Softmax()),
        (snn.GlobalAvgPool(), snn.Dense(3)),
    ]
)
TRANSFORMER = Patches(9, 1), Tokens(2), LayerNorm(0.1), Attention(1), ExactGelu(), ClassToken(True)
EVERY_LAYER = snn.Network(
    (9, 8, 2),
    (
        *(snn.Conv(4, 3, padding=1), snn.GroupNorm(2), snn.Relu(), snn.MaxPool(3, 1)),
        *(snn.LocalResponseNorm(3, 0.5), snn.LocalResponseNorm(2, 0.5, region="within"), snn.Dropout(0.2)),
        *(
            snn.Residual((snn.Conv(6, 3, 2, 1), snn.Tanh())),
            snn.Residual((snn.Conv(6, 1),)),
            snn.Residual((snn.MaxPool(3, 1, padding=1),), shortcut=(snn.Rescale((1, 2, 3, 3, 2, 1)),)),
            snn.AvgPool(2, 1),
        ),
        *(
            snn.Gelu(),
            snn.Sigmoid(),
            snn.Residual(TRANSFORMER, shortcut=(snn.GlobalAvgPool(),)),
            snn.Dense(3),
            snn.Softmax(),
        ),
    ),
)


@st.composite
def networks(draw):
    shape = draw(st.tuples(st.integers(5, 9), st.integers(5, 9), st.sampled_from([1, 3, 5])))
    try:
        return snn.Network(shape, (*sum(draw(st.lists(blocks, min_size=1, max_size=2)), ()), *draw(heads)))
    except snn.InputError:
        hypothesis.reject()


def random_like(tree, rng):
    return jax.tree.map(lambda leaf: jnp.asarray(0.4 * rng.normal(size=leaf.shape), leaf.dtype), tree)
