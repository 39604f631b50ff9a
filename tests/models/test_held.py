"""Arrays that no solver may move, and models that could only train wrongly."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import simplenn_jax as snn
from tests.cases import KEY, stripes

pytestmark = pytest.mark.usefixtures("float32", "as_users_have_it")
X = np.float32(np.random.default_rng(0).normal(size=(64, 4)))
W = np.float32(np.random.default_rng(1).normal(size=(4, 3)))
Y = (X @ W).argmax(1)


@pytest.mark.parametrize(
    "solver", [snn.NewtonCG(), snn.FastNewton(), snn.Optax(optax.adamw(0.1, weight_decay=0.5))]
)
def test_weights_that_no_gradient_reaches_stay_as_they_are(solver):
    def model(params, x):
        return (x - jax.lax.stop_gradient(params["centre"])) @ params["w"]

    params = {"centre": jnp.full(4, 5.0), "unused": jnp.ones(2), "w": 0.1 * W[::-1]}
    objective = snn.Objective(model, "cross-entropy", C=1, devices=1)
    fit = snn.fit(objective, solver, params, X + 5, Y, key=KEY, steps=60)
    assert (fit.params["centre"].tolist(), fit.params["unused"].tolist()) == ([5] * 4, [1] * 2)
    assert np.mean(model(fit.params, X + 5).argmax(1) == Y) > 0.85


def test_statistics_that_a_layer_was_built_to_keep_are_kept():
    norm = nnx.BatchNorm(4, use_running_average=True, rngs=nnx.Rngs(0))
    norm.mean[...] = jnp.full(4, 2.0)
    model, params = snn.wrap(nnx.Sequential(norm, nnx.Linear(4, 3, rngs=nnx.Rngs(0))))
    fit = snn.fit(
        snn.Objective(model, "cross-entropy", devices=1), snn.NewtonCG(), params, X, Y, key=KEY, steps=3
    )
    assert model.unwrap(fit.params).layers[0].mean[...].tolist() == [2] * 4


def test_what_would_train_wrongly_is_refused():
    class Filter(eqx.Module):
        gains: jax.Array
        bias: jax.Array

        def __call__(self, x):
            return (jnp.fft.rfft(x) * self.gains).real + self.bias

    with pytest.raises(snn.InputError, match="complex"):
        snn.wrap(Filter(jnp.ones(3, "complex64"), jnp.zeros(3)))
    with pytest.raises(snn.InputError, match="one output is always 1"):
        snn.value_and_grad(snn.Objective(lambda w, x: x @ w, "cross-entropy"), W[:, :1], X, np.float32(Y > 0))
    images = np.float32(stripes(4)[0])
    with pytest.raises(snn.InputError, match="would move only the inputs"):
        snn.value_and_grad(
            snn.Objective(lambda w, x: w * x, augment=snn.Augment(True)), W[0, 0], images, images
        )


def test_a_masked_class_costs_nothing():
    objective = snn.Objective(lambda w, x: x @ w + np.float32([0, 0, 0, -np.inf]), "cross-entropy")
    f, gradient = snn.value_and_grad(objective, np.zeros((4, 4), np.float32), X, Y)
    assert (f, np.isfinite(gradient).all()) == (pytest.approx(np.log(3)), True)


def test_fast_newton_crosses_the_flat_part_of_a_robust_loss():
    objective = snn.Objective(lambda p, x: x @ p[0] + p[1], optax.huber_loss, devices=1)
    fit = snn.fit(
        objective, snn.FastNewton(), (jnp.zeros(4), jnp.zeros(())), X, 100 * X @ W[:, 0] + 1000, key=KEY
    )
    assert fit.params[1] == pytest.approx(1000, abs=0.1)


def test_a_linear_model_has_suspects():
    x, y = stripes(30)
    data = snn.Dataset(x, np.where(np.arange(30) == 4, 0, y))
    assert snn.train(data, snn.Network((6, 6, 1), [snn.Dense(3)]), steps=2).suspects(data).argmax() == 4
