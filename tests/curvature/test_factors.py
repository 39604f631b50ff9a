"""The factors against dense Gauss-Newton blocks, where they are exact."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import simplenn_jax as snn
from simplenn_jax.curvature import factors
from simplenn_jax.objective import losses
from simplenn_jax.objective.api import requested_execution
from simplenn_jax.objective.objective import for_inputs
from tests import oracle
from tests.cases import KEY, error, flat, placed, ridge


def estimate(objective, params, x, y):
    data = placed(objective, x, y)
    return jax.jit(factors.estimate)(objective, params, data, KEY, None)


def solved(objective, found, v):
    return factors.precondition(factors.decompose(requested_execution(objective).mesh, found), v, 0.1)


def dense_matrix(net, params, x):
    return oracle.dense(
        functools.partial(oracle.forward, net.layers), params, x, np.zeros(len(x), int), "mse", 1
    )[3]


@pytest.mark.parametrize(
    "net",
    [
        # One output, so that no noise is drawn; and one position with one derivative for all instances.
        snn.Network((2, 3, 1), (snn.Dense(4), snn.Dense(1))),
        snn.Network((3, 3, 2), (snn.Conv(4, 3), snn.Dense(1))),
    ],
)
def test_linear_layers_give_the_exact_blocks(net):
    params, x = snn.init_params(KEY, net), np.random.default_rng(0).normal(size=(11, *net.input_shape))
    objective, matrix, start = snn.Objective(net, bsize=2), dense_matrix(net, params, x), 0
    found = estimate(objective, params, x, np.zeros(11, int))
    solution = flat(solved(objective, found, params))
    for inputs, outputs in map(jax.tree.leaves, found.values()):
        part = slice(start, start := start + inputs.shape[-1] * outputs.shape[-1])
        block = matrix[part, part]
        assert error(np.kron(inputs[0], outputs[0]), block) < 1e-12
        assert (
            error(solution[part], np.linalg.solve(block + 0.1 * np.eye(len(block)), flat(params)[part]))
            < 1e-9
        )


def test_one_instance_gives_the_exact_blocks_of_a_nonlinear_network():
    net = snn.Network((2, 2, 1), (snn.Dense(5), snn.Tanh(), snn.Dense(1)))
    params, x = snn.init_params(KEY, net), np.arange(4.0).reshape(1, 2, 2, 1)
    inputs, outputs = jax.tree.leaves(estimate(snn.Objective(net), params, x, np.zeros(1, int))["0.kernel"])
    assert error(np.kron(inputs[0], outputs[0]), dense_matrix(net, params, x)[:25, :25]) < 1e-12


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_factors_of_a_pooled_convolution_are_those_of_its_unpooled_products(dtype):
    # One output, so that u is +-sqrt(2); and 16 positions, so that every patch is taken.
    layers = snn.Conv(3, 3, padding=1), snn.Relu(), snn.MaxPool(2), snn.Dense(1)
    net, x = snn.Network((4, 4, 5), layers), np.random.default_rng(0).normal(size=(7, 4, 4, 5)).astype(dtype)
    params = snn.init_params(KEY, net, dtype)
    found = estimate(snn.Objective(net, bsize=2), params, x, np.zeros(7, int))["0.kernel"]

    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    rows = np.array(
        [[*p[i : i + 3, j : j + 3].ravel(), 1] for p in padded for i in range(4) for j in range(4)]
    )
    products = oracle.layer_output(layers[0], params[0], x)
    slopes = jax.grad(lambda y: oracle.forward(layers[1:], params[1:], y).sum())(products).reshape(-1, 3)
    assert error(found.inputs[0], rows.T @ rows / len(rows)) < 1e-5
    assert error(found.outputs[0], 2 * slopes.T @ slopes / len(x)) < 1e-5


def test_patches_are_drawn_from_all_over_the_image():
    net = snn.Network((32, 32, 1), (snn.Conv(1, 1), snn.GlobalAvgPool(), snn.Dense(1)))
    x = np.broadcast_to(np.triu(np.ones((32, 32)), 1)[..., None], (60, 32, 32, 1))  # Zero on the diagonal.
    found = estimate(snn.Objective(net), snn.init_params(KEY, net), x, np.zeros(60, int))["0.kernel"]
    assert found.inputs[0, 0, 0] == pytest.approx(x.mean(), abs=0.04)


def test_an_unknown_model_gets_the_exact_diagonal():
    params, x, y = ridge(20)
    objective = for_inputs(snn.Objective(lambda p, x: x @ jnp.sin(p["w"]), bsize=3), params, x)
    assert error(estimate(objective, params, x, y), 2 * (x**2).mean(0)) < 1e-12


def test_a_wide_side_keeps_its_diagonal_blocks(monkeypatch):
    assert factors.side_blocks(1024) == (1, 1024)
    assert factors.side_blocks(4097) == (33, 125)
    monkeypatch.setattr(factors, "FULL_WIDTH", 4)
    monkeypatch.setattr(factors, "BLOCK_WIDTH", 3)
    net = snn.Network((7, 1, 1), (snn.Dense(1),))
    params, x = snn.init_params(KEY, net), np.random.default_rng(0).normal(size=(9, 7, 1, 1))
    objective, group = snn.Objective(net), np.arange(8) // 3
    found = estimate(objective, params, x, np.zeros(9, int))
    blocks = dense_matrix(net, params, x) * (group[:, None] == group[None]) + 0.1 * np.eye(8)
    assert error(solved(objective, found, params), np.linalg.solve(blocks, flat(params))) < 1e-9


@pytest.mark.parametrize(
    "loss", [*losses.LOSSES.values(), losses.OwnLoss(lambda z, y: jnp.log(jnp.cosh(z.sum())) + z @ z)]
)
def test_samples_have_the_hessian_as_covariance(loss):
    z, y = jnp.array([0.3, -1.0, 0.8]), jnp.int32(1)
    u = jax.vmap(lambda key: loss.hessian_sample(z, y, key))(jax.random.split(KEY, 20_000))
    assert error(u.T @ u / len(u), jax.hessian(loss.value)(z, y)) < 0.02


@pytest.mark.parametrize("loss", losses.LOSSES.values())
def test_each_loss_knows_its_factor_for_any_shape_and_soft_targets(loss):
    z, y = np.random.default_rng(0).uniform(size=(2, 2, 3))
    root = jax.vmap(lambda unit: loss.hessian_root(z, y, unit).ravel())(np.eye(6).reshape(6, 2, 3))
    assert error(root.T @ root, jax.hessian(loss.value)(z, y)) < 1e-12


def test_a_wide_layer_trains_on_every_device(float32):
    # As one batch, the blocks' eigendecompositions would deadlock with the other devices' all-reduce.
    net, x = snn.Network((40, 40, 1), (snn.Dense(2),)), np.random.default_rng(0).normal(size=(30, 40, 40, 1))
    fit = snn.fit(
        snn.Objective(net),
        snn.FastNewton(),
        snn.init_params(KEY, net),
        x,
        np.arange(30) % 2,
        key=KEY,
        steps=9,
    )
    assert fit.f < fit.history[0]["f"]


def test_a_weight_that_is_used_twice_has_the_factors_of_one_use_at_two_positions():
    class RowByRow(snn.Conv):
        def apply(self, params, x, run):
            return jnp.concatenate([run.visit(self, params, row) for row in jnp.split(x, 2, 1)], 1)

    twice, once = (
        snn.Network((2, 1, 3), (kind(4, 1), snn.Tanh(), snn.Dense(1))) for kind in (RowByRow, snn.Conv)
    )
    params, x = snn.init_params(KEY, once), np.random.default_rng(0).normal(size=(5, 2, 1, 3))
    found = [estimate(snn.Objective(net), params, x, np.zeros(5, int))["0.kernel"] for net in (twice, once)]
    assert error(*found) < 1e-12
