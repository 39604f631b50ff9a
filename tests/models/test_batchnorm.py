"""Batch normalisation: groups that depend on the key alone, and statistics that are no weights."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import simplenn_jax as snn
from simplenn_jax.objective.examples import in_groups, rows_of
from simplenn_jax.objective.statistics import with_statistics
from tests import oracle
from tests.cases import KEY, error, flat, placed, stripes, tiny_problem, up_to
from tests.networks import random_like

BODY = snn.Conv(3, 3, padding=1, bias=False), snn.MaxPool(2), snn.BatchNorm(), snn.Tanh()
NET = snn.Network((6, 6, 1), (*BODY, snn.Dense(4), snn.BatchNorm(scale=False), snn.Relu(), snn.Dense(3)))
HELD = flat(
    jax.tree.map_with_path(
        lambda path, leaf: np.full(leaf.shape, path[-1].name in ("mean", "variance")),
        snn.init_params(KEY, NET),
    )
)


def problem(count):
    params = jax.tree.map(jnp.abs, random_like(snn.init_params(KEY, NET), np.random.default_rng(0)))
    return jax.tree.map(lambda a, b: a + 0.3 * b, snn.init_params(KEY, NET), params), *tiny_problem(count)[1:]


@pytest.mark.parametrize(("chunk", "devices"), [(1, 1), (7, 2), (4, 3)])
def test_f_its_gradient_and_the_product_are_those_of_the_groups(chunk, devices):
    (params, x, y), objective = (
        problem(14),
        snn.Objective(NET, C=0.5, group=4, bsize=chunk, devices=up_to(devices)),
    )
    ids = np.asarray(in_groups(placed(dataclasses.replace(objective, devices=1), x, y), 4, KEY).ids)
    rows = np.asarray(rows_of(ids))
    assert (sorted(ids[:14]), list(rows[14:])) == (list(range(14)), list(ids[:2]))

    def in_fours(params, _):
        return jnp.concatenate(
            [oracle.forward(NET.layers, params, x[group], True) for group in rows.reshape(4, 4)]
        )[:14]

    _, f, gradient, matrix = oracle.dense(in_fours, params, x, y[ids[:14]], "mse", 0.5)
    f, gradient = f - (flat(params)[HELD] ** 2).sum() / 14, np.where(HELD, 0, gradient)
    assert error(snn.value_and_grad(objective, params, x, y, key=KEY), (f, gradient)) < 1e-11
    for product in ("stored", "recomputed") if devices == 2 else ():
        assert (
            error(
                snn.gauss_newton(objective, params, x, y, product=product, key=KEY)(params),
                matrix @ flat(params),
            )
            < 1e-11
        )


def test_without_a_key_the_running_statistics_are_used_and_have_no_derivative():
    (params, x, y), objective = problem(5), snn.Objective(NET, C=np.inf)
    _, f, gradient, matrix = oracle.dense(
        functools.partial(oracle.forward, NET.layers), params, x, y, "mse", np.inf
    )
    assert error(snn.value_and_grad(objective, params, x, y), (f, np.where(HELD, 0, gradient))) < 1e-11
    wanted = np.where(HELD, 0, matrix @ np.where(HELD, 0, flat(params)))
    assert error(snn.gauss_newton(objective, params, x, y, True)(params), wanted) < 1e-11


def test_groups_mix_data_that_is_sorted_by_class():
    data = placed(snn.Objective(NET), np.zeros((96, 6, 6, 1)), np.arange(96) // 32)
    groups = np.asarray(in_groups(data, 32, KEY).y).reshape(-1, 32)[:3]
    assert [len(set(group)) for group in groups] == [3, 3, 3]


@pytest.mark.parametrize(
    "solver",
    [snn.FastNewton(batch_size=16), snn.Adam(0.02, batch_size=16), snn.NewtonCG(24)],
    ids=lambda s: s.name,
)
def test_training_ends_with_the_statistics_of_its_weights_on_any_devices(solver):
    x, y = stripes(64)
    x, params = x / 255, snn.init_params(KEY, NET)
    one, several = (
        snn.fit(
            snn.Objective(NET, "cross-entropy", C=1, group=8, bsize=b, devices=up_to(d)),
            solver,
            params,
            x,
            y,
            key=KEY,
            steps=6,
        )
        for b, d in ((64, 1), (8, 3))
    )
    # The bias before a normalisation has no effect, so it follows nothing but rounding errors.
    assert error(*(snn.feedforward(NET, fit.params, x) for fit in (several, one))) < 1e-6
    pooled = oracle.forward(BODY[:2], one.params[:2], x)
    assert error(one.params[2].mean, pooled.mean((0, 1, 2))) < 1e-10
    assert error(one.params[2].variance, pooled.var((0, 1, 2))) < 0.05
    assert (snn.feedforward(NET, one.params, x).argmax(1) == y).mean() > 0.9


def test_the_running_variance_is_unbiased():
    net, x = snn.Network((1, 1, 2), (snn.BatchNorm(), snn.Dense(1))), np.arange(8.0).reshape(4, 1, 1, 2) ** 2
    objective = snn.Objective(net, group=4)
    params = jax.jit(with_statistics)(
        objective, snn.init_params(KEY, net), placed(objective, x, np.zeros(4)), KEY
    )
    assert error(params[0].variance, x.var((0, 1, 2), ddof=1)) < 1e-12
