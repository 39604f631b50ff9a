"""The damped systems against dense matrices, and whole steps in every space."""

import dataclasses
import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import simplenn_jax as snn
from simplenn_jax.objective.api import placed
from simplenn_jax.objective.objective import loss_of
from simplenn_jax.solvers import damped_systems
from tests.cases import KEY, error, flat, stripes, up_to

RNG = np.random.default_rng(0)
X, LABELS, TARGETS = RNG.normal(size=(11, 2)), np.arange(11) % 3, RNG.normal(size=(11, 3))
PARAMS = {"a": RNG.normal(size=(2, 4)), "b": RNG.normal(size=(4, 3))}
WEIGHTS, DAMPING = RNG.uniform(0, 2, 11), 0.03


def model(params, x):
    return jnp.tanh(x @ params["a"]) @ params["b"]


def robust(z, y):
    return jnp.sum(jnp.log(jnp.cosh(z - y)))


def solutions(space, metric, objective, params, data):
    """The step; and f and the correction after it."""
    point, _ = snn.LevenbergMarquardt()._point(objective, params, data, KEY)
    _, gradient = point.slope()
    if space == "residuals":
        system = damped_systems.AmongResiduals(point, gradient, lambda _: metric)
    else:
        system = damped_systems.AmongWeights(
            point, gradient, lambda _: metric, 7 if space == "sketch" else None, KEY
        )
    step, bend = system.solve(jnp.asarray(DAMPING))
    return step, *bend(step), system.diagonal


@pytest.mark.parametrize("space", ["weights", "residuals", "sketch"])
@pytest.mark.parametrize(
    ("options", "y"),
    [
        ({"bsize": 2, "devices": 3}, TARGETS),
        (
            {
                "bsize": 64,
                "devices": 1,
                "C": 0.5,
                "anchor": jax.tree.map(np.cos, PARAMS),
                "class_weights": np.array([1.0, 2, 3]),
                "smoothing": 0.1,
            },
            LABELS,
        ),
        ({"loss": "cross-entropy", "bsize": 4, "devices": 2, "C": 2.0}, LABELS),
        ({"loss": robust, "bsize": 1, "devices": 2}, TARGETS),
    ],
)
def test_a_step_and_its_acceleration_are_the_dense_ones(space, options, y):
    objective = snn.Objective(model, **options | {"devices": up_to(options["devices"])})
    theta, unflatten = ravel_pytree(PARAMS)
    decay, centre = 1 / (11 * options.get("C", np.inf)), flat(options.get("anchor", [0.0]))
    metric = np.ones(20) if decay else np.geomspace(0.1, 10, 20)

    def outputs(theta):
        return model(unflatten(theta), X).ravel()

    def mean_loss(z):
        return WEIGHTS @ jax.vmap(loss_of(objective))(z.reshape(11, 3), y) / WEIGHTS.sum()

    def f(theta):
        return mean_loss(outputs(theta)) + decay / 2 * jnp.sum((theta - centre) ** 2)

    J, B, gradient = jax.jit(
        lambda t: (jax.jacfwd(outputs)(t), jax.hessian(mean_loss)(outputs(t)), jax.grad(f)(t))
    )(theta)
    basis = np.eye(20)
    if space == "sketch":
        basis = (
            np.asarray(damped_systems._sketch(metric, 7, KEY)).ravel()[:20, None]
            * np.eye(7)[np.arange(20) % 7]
        )
    inverse = (
        basis @ np.linalg.inv(basis.T @ (J.T @ B @ J + np.diag(decay + DAMPING * metric)) @ basis) @ basis.T
    )
    step = -inverse @ gradient
    correction = -inverse @ J.T @ B @ (outputs(theta + step) - outputs(theta) - J @ step)
    found = jax.jit(functools.partial(solutions, space))(metric, *placed(objective, PARAMS, X, y, WEIGHTS))
    assert max(map(error, found, (step, f(theta + step), correction, np.diag(J.T @ B @ J)))) < 1e-9


def test_whole_steps_agree_in_both_spaces_with_batch_statistics_and_dropout():
    net = snn.Network((6, 6, 1), (snn.Dense(3), snn.BatchNorm(), snn.Tanh(), snn.Dropout(0.1), snn.Dense(3)))
    (x, y), params = stripes(14), snn.init_params(KEY, net)
    objective = snn.Objective(net, "cross-entropy", C=1, group=4, bsize=4)
    fits = [
        snn.fit(
            dataclasses.replace(objective, devices=up_to(devices)),
            snn.LevenbergMarquardt(space),
            params,
            x / 255,
            y,
            key=KEY,
            steps=3,
        )
        for space, devices in (("weights", 1), ("residuals", 3))
    ]
    assert error(fits[0].params, fits[1].params) < 1e-9
    assert fits[0].history[-1]["f"] < fits[0].history[0]["f"]


def test_a_large_problem_goes_on_in_a_sketch_and_says_so(caplog):
    x = np.random.default_rng(1).normal(size=(4100, 1))
    with caplog.at_level(logging.INFO, "simplenn_jax"):
        fit = snn.least_squares(
            (lambda w, x: w.sum() * x - 2 * x, x),
            np.zeros(4200),
            steps=1,
            solver=snn.LevenbergMarquardt(sketch=8),
        )
    assert "sketch of 8 of the 4200" in caplog.text
    assert fit.f < 0.1 * np.mean(4 * x**2)
    spaces = [
        snn.LevenbergMarquardt()._sized(*sizes).space for sizes in ((700, 10**6), (10**6, 700), (4200, 4100))
    ]
    assert spaces == ["weights", "residuals", "sketch"]


def test_the_command_trains_and_repeats(cli, tmp_path):
    from tests.cases import write_tiny_files

    assert (
        cli(
            "train",
            *write_tiny_files(tmp_path),
            "--solver",
            "levenberg-marquardt",
            "--iter_max",
            4,
            "--out",
            "r",
        )[0]
        == 0
    )
    assert snn.load_model("r").accuracy(snn.Dataset(*stripes())) == 1
    assert snn.reproduce("r").identical
