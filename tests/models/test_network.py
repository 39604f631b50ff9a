import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import simplenn_jax as snn
from simplenn_jax.base.backend import Backend, tracing_for
from simplenn_jax.models.network.layer import Pass
from simplenn_jax.models.network.network import param_shapes
from tests import oracle
from tests.cases import KEY, TINY, error, flat, stripes


@pytest.mark.parametrize(("shape", "count"), [((28, 28, 1), 62_026), ((32, 32, 3), 68_106)])
def test_size_of_cnn_4layers(shape, count):
    assert sum(leaf.size for leaf in jax.tree.leaves(param_shapes(snn.preset("CNN_4layers", shape)))) == count


@pytest.mark.parametrize(
    ("name", "weighted"), [("CNN_7layers", 7), ("VGG11", 11), ("VGG13", 13), ("VGG16", 16), ("VGG19", 19)]
)
def test_depth_of_presets(name, weighted):
    assert (
        sum(isinstance(layer, snn.Conv | snn.Dense) for layer in snn.preset(name, (32, 32, 3)).layers)
        == weighted
    )


def test_initial_weights_are_he_normal_with_zero_biases():
    kernel, bias, *_ = jax.tree.leaves(
        snn.init_params(KEY, snn.Network((5, 5, 40), (snn.Conv(50, 5), snn.Dense(2))))
    )
    assert kernel.shape == (5, 5, 40, 50)
    assert np.var(kernel) == pytest.approx(2 / 1000, rel=0.03)
    assert not bias.any()


def test_feedforward_composes_with_transformations(float32):
    layers = (
        snn.Conv(5, 3),
        snn.Relu(),
        snn.MaxPool(2),
        snn.Conv(2, 3, padding=1),
        snn.MaxPool(2),
        snn.Tanh(),
        snn.Dense(2),
    )
    net = snn.Network((7, 7, 1), layers)
    params, x = snn.init_params(KEY, net), jax.random.normal(KEY, (2, 7, 7, 1))

    def derivatives(apply):
        def loss(p, image):
            return jnp.sum(apply(p, image[None]) ** 2)

        each = jax.vmap(jax.grad(loss), (None, 0))(params, x)
        second = jax.jvp(lambda p: jax.grad(loss)(p, x[0]), (params,), (params,))[1]
        return (
            each,
            jax.jacrev(apply, 1)(params, x),
            second,
            jax.grad(lambda p: jax.grad(loss, 1)(p, x[0]).sum())(params),
        )

    ours, obvious = (
        jax.jit(functools.partial(derivatives, f))() for f in (net, functools.partial(oracle.forward, layers))
    )
    for got, wanted in zip(ours, obvious, strict=True):
        assert error(got, wanted) < 1e-4


def test_a_tie_goes_to_the_first_entry_with_rows_running_fastest():
    x = jnp.array([[0.0, 1.0], [1.0, 1.0]]).reshape(1, 2, 2, 1)
    assert jax.grad(lambda x: snn.maxpooling(x, 2).sum())(x).ravel().tolist() == [0, 0, 1, 0]


def test_relu_has_slope_zero_at_zero():
    slopes = jax.grad(lambda x: snn.Relu().apply((), x, Pass()).sum())(jnp.array([-1.0, 0.0, 1e-30, 5.0]))
    assert slopes.tolist() == [0, 0, 1, 1]


def test_dropout_keeps_the_mean_and_is_off_without_keys():
    x, layer = jnp.ones((50, 400)), snn.Dropout(0.25)
    dropped = layer.apply((), x, Pass(jax.random.split(KEY, 50)))
    assert float((dropped == 0).mean()) == pytest.approx(0.25, abs=0.01)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.02)
    assert layer.apply((), x, Pass()) is x


def test_a_last_softmax_gives_probabilities():
    net = snn.Network((6, 6, 1), (*TINY.layers, snn.Softmax()))
    params, x = snn.init_params(KEY, net), stripes(4)[0] / 255
    assert (
        error(snn.feedforward(net, params, x), jax.nn.softmax(snn.feedforward(TINY, params[:-1], x))) < 1e-12
    )


def test_products_are_float32_on_a_gpu_unless_less_is_asked_for(float32):
    def program():
        with tracing_for(Backend("gpu")):
            return snn.feedforward.lower(
                TINY, param_shapes(TINY), np.zeros((1, 6, 6, 1), np.float32)
            ).as_text()

    assert all(
        "HIGHEST" in line for line in program().splitlines() if "convolution" in line or "dot_general" in line
    )
    assert "stablehlo.convolution" in program()
    with jax.default_matmul_precision("bfloat16"):
        assert "HIGHEST" not in program()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: snn.Network((4, 4, 1), (snn.MaxPool(2), snn.Conv(1, 3), snn.Dense(2))),
            r"layer 2 \(conv\).*shrinks",
        ),
        (lambda: snn.Network((4, 4, 1), (snn.Dense(3), snn.MaxPool(2))), r"layer 2 \(maxpool\).*flat"),
        (lambda: snn.Network((4, 4, 1), (snn.Relu, snn.Dense(3))), "layer 1 is"),
        (lambda: snn.Network((4, 4, 1), (snn.Conv(2, 3),)), "dense layer"),
        (lambda: snn.Network((4, 4, 3), (snn.GroupNorm(2), snn.Dense(2))), "2 groups do not divide its 3"),
        (lambda: snn.Conv(0, 3), "channels"),
        (lambda: snn.preset("CNN_4layer", (28, 28, 1)), "did you mean 'CNN_4layers'"),
        (
            lambda: snn.feedforward(TINY, snn.init_params(KEY, TINY), np.zeros((2, 1, 6, 6))),
            r"\(2, 1, 6, 6\)",
        ),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(snn.InputError, match=message):
        build()


def test_a_new_layer_type_needs_only_its_class(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Square(snn.Layer, kind="square"):
        def apply(self, params, x, run):
            return x * x

    (tmp_path / "net.toml").write_text('layers = [{ type = "square" }, { type = "dense", units = 3 }]')
    data = snn.Dataset(*stripes())
    model = snn.train(data, tmp_path / "net.toml", steps=3, C=1)
    model.save(tmp_path / "model.safetensors")
    loaded = snn.load_model(tmp_path / "model.safetensors")
    assert loaded.net.layers[0] == Square()
    assert (flat(loaded.params) == flat(model.params)).all()
    assert model.history[-1]["f"] < model.history[0]["f"]
