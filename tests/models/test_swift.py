import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import simplenn_jax as snn
from simplenn_jax.models.network.layer import with_shapes
from simplenn_jax.models.network.swift import SIZES
from tests.cases import KEY, error, flat, stripes


@hypothesis.given(st.integers(1, 600), st.integers(1, 600), st.sampled_from([1, 3]), st.integers(2, 1000))
@hypothesis.example(8, 8, 1, 2)
@hypothesis.example(224, 224, 3, 1000)
def test_the_presets_fit_any_images_and_grow_in_cost(rows, columns, channels, classes):
    nets = [snn.preset(name, (rows, columns, channels), classes) for name in SIZES]
    costs = [
        sum(layer.flops(shape) for layer, shape in with_shapes(net.layers, net.input_shape)) for net in nets
    ]
    assert costs == sorted(set(costs)) or min(rows, columns) < 24  # Smaller images leave out pools.
    assert all(
        net.outputs == classes and min(rows, columns, 3) <= min(net.shapes[-3][:2]) < 6 for net in nets
    )


def test_whitening_gives_unit_variance_at_any_scale_and_is_not_trained(float32):
    net = snn.Network((6, 6, 1), (snn.Whiten(8, 2), snn.Relu(), snn.MaxPool(2), snn.Dense(3)))
    x, y = stripes(200)
    x = x - x.mean()
    small, large = (snn.init_params(KEY, net, images=x * scale) for scale in (2**-10, 1))
    assert error(small[0].kernel, 2**10 * large[0].kernel) < 1e-3
    responses = np.asarray(snn.padding_and_phiZ(x, 2)).reshape(-1, 4) @ np.asarray(large[0].kernel).reshape(
        4, 8
    )
    assert (responses**2).mean(0) == pytest.approx(1, abs=0.06)
    assert error(responses[:, 4:], -responses[:, :4]) < 1e-6
    fit = snn.fit(snn.Objective(net), snn.SGD(), large, x, y, key=KEY, steps=2)
    assert [(flat(new) == flat(old)).all() for new, old in zip(fit.params[::3], large[::3], strict=True)] == [
        True,
        False,
    ]


def test_blank_images_give_finite_filters():
    net = snn.Network((4, 4, 1), (snn.AvgPool(2), snn.Whiten(4, 2), snn.Dense(2)))
    assert np.isfinite(jax.tree.leaves(snn.init_params(KEY, net, images=np.zeros((3, 4, 4, 1))))[0]).all()


@pytest.mark.parametrize("channels", [2, 5])
def test_an_identity_start_passes_channels_on(channels):
    layer, x = (
        snn.Conv(channels, 3, padding=1, identity=True),
        np.random.default_rng(0).normal(size=(2, 4, 4, 3)),
    )
    y = layer.linear(layer.init(KEY, (4, 4, 3), float), x, None)[0]
    assert error(y[..., :3], 2**0.5 * x[..., :channels]) < 1e-12
    assert np.abs(y).max((0, 1, 2)).min() > 0
