"""Solvers and layers written outside the package, from public names alone."""

import dataclasses
import functools
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import simplenn_jax as snn
from experiments.costs.kills import outcome
from tests import oracle
from tests.cases import KEY, TINY, error, flat, linear, ridge, stripes, tiny_problem


class SignState(NamedTuple):
    params: Any
    velocity: Any
    progress: snn.Progress


class SignInfo(NamedTuple):
    batch_f: jax.Array


@dataclasses.dataclass(frozen=True)
class Signum(snn.Solver):
    name = "signum"

    rate: float = snn.option(0.02, "signum: how far each weight moves.")
    rows: int = 16

    def init(self, objective, params, data, key):
        return SignState(params, jax.tree.map(jnp.zeros_like, params), snn.Progress.start())

    def step(self, objective, state, data, key):
        t = state.progress.steps
        batch = snn.minibatch(data, key, t, self.rows)
        f, gradient = snn.value_and_grad(objective, state.params, batch, key=jax.random.fold_in(key, t))
        velocity = jax.tree.map(lambda v, g: 0.8 * v + g, state.velocity, gradient)
        params = jax.tree.map(lambda p, v: p - self.rate * jnp.sign(v), state.params, velocity)
        progress = state.progress.after_step(-(-data.total // self.rows), diverged=~jnp.isfinite(f))
        return SignState(params, velocity, progress), SignInfo(f)


def test_a_solver_of_ones_own_trains_logs_resumes_and_is_planned(cli, tmp_path):
    data = snn.Dataset(*stripes())
    train = functools.partial(snn.train, data, TINY, C=1, shift=1)
    model = train(Signum(), steps=8, out="whole", rate=0.03)
    assert model.accuracy(data) > 0.9
    assert [(r["steps"], r["batch_f"] > 0) for r in model.history] == [(4 * n, True) for n in range(1, 9)]
    train(Signum(0.03), steps=3, out="parts")
    with pytest.raises(snn.InputError, match="setting rate was 0.03"):
        train(Signum(), steps=8, out="parts", resume=True)
    train("signum", rate=0.03, steps=8, out="parts", resume=True)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    assert json.loads((tmp_path / "whole" / "config.json").read_text())["settings"]["rows"] == 16
    assert snn.reproduce("whole", data).identical
    assert snn.memory_report(TINY, Signum())["parts"]["solver"] > 0


def test_a_solver_of_ones_own_fits_any_model():
    params, x, y = ridge()
    fit = snn.fit(snn.Objective(linear, C=np.inf), Signum(), params, x, y, key=KEY, steps=20)
    assert fit.f < 0.05 * np.mean(y**2)


@dataclasses.dataclass(frozen=True)
class Gain(snn.WeightedLayer, kind="gain"):
    def init(self, key, shape, dtype):
        return 1 + 0.1 * jax.random.normal(key, shape, dtype)

    def product(self, weights, x):
        return x * weights[None]


@dataclasses.dataclass(frozen=True)
class Quadratic(snn.WeightedLayer, kind="quadratic"):
    """Three arrays, whose keys do not sort in the order of their use."""

    def output_shape(self, shape):
        return (4,)

    def init(self, key, shape, dtype):
        w = 0.2 * jax.random.normal(key, (2, np.prod(shape), 4), dtype)
        return {"w": w[0], "square": w[1], "bias": jnp.zeros(4, dtype)}

    def product(self, weights, x):
        x = x.reshape(len(x), -1)
        return x @ weights["w"] + x**2 @ weights["square"] + weights["bias"][None]


@dataclasses.dataclass(frozen=True)
class Matrix(snn.WeightedLayer, kind="matrix"):
    def init(self, key, shape, dtype):
        return jax.random.orthogonal(key, shape[0], dtype=dtype)

    def product(self, weights, x):
        return x @ weights

    def kronecker_inputs(self, x):
        return x[:, None]


@dataclasses.dataclass(frozen=True)
class Swish(snn.Layer, kind="swish"):
    """A plain layer, with one weight that does not enter linearly."""

    def init(self, key, shape, dtype):
        return jnp.ones((), dtype)

    def apply(self, params, x, run):
        return x * jax.nn.sigmoid(params * x)


class Doubled(snn.Conv):
    def apply(self, params, x, run):
        return 2 * super().apply(params, x, run) * params.bias.sum()


class Squashed(snn.Conv):
    def linear(self, weights, x, winners):
        return jnp.sin(3 * super().linear(weights, x, winners)[0]), None


class Leaky(snn.Relu):
    def apply(self, params, x, run):
        return jnp.abs(x)


def obvious(layers, params, x):
    for layer, weights in zip(layers, params, strict=True):
        plain = (
            oracle.layer_output(snn.Conv(3, 3, padding=1), weights, x) if isinstance(layer, snn.Conv) else x
        )
        match layer:
            case Doubled():
                x = 2 * plain * weights.bias.sum()
            case Squashed():
                x = jnp.sin(3 * plain)
            case Leaky() | Swish():
                x = layer.apply(weights, x, None)
            case Gain() | Quadratic() | Matrix():
                x = layer.product(weights, x)
            case _:
                x = oracle.layer_output(layer, weights, x)
    return x


POOL = snn.Relu(), snn.MaxPool(2)
OWN_LAYERS = {
    "weighted": (Gain(), snn.Conv(3, 3, padding=1), Swish(), Quadratic(), snn.Tanh(), Matrix()),
    "subclasses": (Doubled(3, 3, padding=1), *POOL, snn.Conv(3, 3, padding=1), Leaky(), snn.MaxPool(2)),
    "nonlinear": (Squashed(3, 3, padding=1), *POOL),
}


@pytest.mark.parametrize("name", OWN_LAYERS)
def test_layers_of_ones_own_get_every_product_and_solver(float32, tmp_path, name):
    net, (_, x, y) = snn.Network((6, 6, 1), (*OWN_LAYERS[name], snn.Dense(3))), tiny_problem(20)
    params, x = jax.tree.map(lambda leaf: leaf + 0.1, snn.init_params(KEY, net)), x.astype(np.float32)
    z, f, gradient, matrix = oracle.dense(functools.partial(obvious, net.layers), params, x, y, "mse", 1)
    objective = snn.Objective(net, C=1, devices=1)
    assert error(snn.value_and_grad(objective, params, x, y), (f, gradient)) < 1e-5
    for product in ("stored", "linearised", "recomputed"):
        assert (
            error(snn.gauss_newton(objective, params, x, y, product=product)(params), matrix @ flat(params))
            < 1e-5
        )
    for solver in (snn.NewtonCG(20, preconditioner="kronecker"), snn.FastNewton(batch_size=5)):
        assert snn.fit(objective, solver, params, x, y, key=KEY, steps=5).f < 0.6 * f
    snn.Model(net, params, np.arange(3)).save(tmp_path / "a.safetensors")
    assert error(snn.load_model(tmp_path / "a.safetensors").scores(x), z) < 1e-5


def test_simplenn_cannot_express_a_subclass(tmp_path):
    net = snn.Network((6, 6, 1), (*OWN_LAYERS["nonlinear"], snn.Dense(3)))
    with pytest.raises(snn.InputError, match=r"layer 1 \(squashed\)"):
        snn.Model(net, snn.init_params(KEY, net), np.arange(3)).save(tmp_path / "a.mat")
