"""Against dense matrices."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import simplenn_jax as snn
from simplenn_jax.curvature import structures
from simplenn_jax.curvature.spectrum import leading
from tests import oracle
from tests.cases import KEY, TINY, error, flat, linear, ridge, tiny_problem

DENSE = snn.Network((6, 6, 1), (snn.Dense(3),))


def dense(net, params, x, y, loss, C=1):
    return oracle.dense(functools.partial(oracle.forward, net.layers), params, x, y, loss, C)


@pytest.mark.parametrize(("net", "loss"), [(TINY, "cross-entropy"), (DENSE, "mse")])
def test_the_spectrum_with_its_repeated_values(net, loss):
    (_, x, y), params = tiny_problem(), snn.init_params(KEY, net)
    top, matrix = (
        snn.spectrum(snn.Objective(net, loss, bsize=8), params, x, y, k=7, key=KEY),
        dense(net, params, x, y, loss)[3],
    )
    assert np.allclose(top.values, np.linalg.eigvalsh(matrix)[::-1][:7], rtol=1e-9, atol=0)
    vectors = np.asarray(jax.vmap(lambda v: ravel_pytree(v)[0])(top.vectors))
    assert error(vectors @ matrix, np.asarray(top.values)[:, None] * vectors) < 1e-6
    assert error((vectors @ vectors.T, top.trace), (np.eye(7), np.trace(matrix))) < 1e-9


@pytest.mark.parametrize(
    "values", [np.repeat(1 / np.arange(1, 101), 4), np.pad([3.0, 1], (0, 398)), np.zeros(400)]
)
def test_slow_decay_low_rank_and_no_rank(values):
    start = np.random.default_rng(0).normal(size=(8, 400))
    found, _, converged = leading(lambda rows: rows * values, start, 6, 1e-7)
    assert (converged, np.allclose(found[:6], values[:6], 1e-9, 1e-12)) == (True, True)


def test_the_trace_of_many_weights_is_estimated_from_the_key():
    params, x, y = ridge(300, 250)
    first, again, other = (
        snn.spectrum(snn.Objective(linear), params, x, y, 2, key=jax.random.key(s)).trace for s in (0, 0, 1)
    )
    assert first == again != other
    assert first == pytest.approx(2 * (x**2).sum() / 300, rel=0.05)


@pytest.mark.parametrize("noise", [None, 0.03])
def test_one_dense_layer_has_the_exact_posterior(noise, monkeypatch):
    monkeypatch.setattr(structures, "_EXACT_PASSES", 0)
    (_, x, y), params, variance = tiny_problem(), snn.init_params(KEY, DENSE), noise or 0.5
    posterior = snn.laplace(
        snn.Objective(DENSE, C=0.3, bsize=8), params, x, y, key=KEY, noise=noise, structure="kronecker"
    )
    (z, _, _, matrix), (theta, unflatten) = dense(DENSE, params, x, y, "mse"), ravel_pytree(params)

    def precision(C):
        return len(x) * matrix / (2 * variance) + np.eye(len(theta)) / C

    def evidence(C):
        fit = -((z - np.eye(3)[y]) ** 2).sum() / (2 * variance) - z.size / 2 * math.log(
            2 * math.pi * variance
        )
        return (
            fit
            - theta @ theta / (2 * C)
            - len(theta) / 2 * math.log(C)
            - np.linalg.slogdet(precision(C))[1] / 2
        )

    jacobian = jax.jacfwd(lambda t: DENSE(unflatten(t), 2 * x[:5]))(theta)
    wanted = np.einsum("nkp,pq,nkq->nk", jacobian, np.linalg.inv(precision(0.3)), jacobian)
    mean, found = posterior.outputs(2 * x[:5])
    assert max(error(mean, DENSE(params, 2 * x[:5])), error(found, wanted)) < 1e-9
    assert [posterior.log_evidence(C) for C in (0.3, 7)] == pytest.approx(
        [float(evidence(C)) for C in (0.3, 7)], rel=1e-9
    )
    best = posterior.best_C
    assert evidence(best) > max(evidence(1.001 * best), evidence(best / 1.001))


def test_the_noise_of_a_regression_is_estimated():
    params, x, y = ridge(2000)
    params = {"w": np.linalg.lstsq(x, 3 * y, rcond=None)[0]}
    posterior = snn.laplace(snn.Objective(linear, C=np.inf), params, x, 3 * y, key=KEY, noise="estimate")
    assert posterior.noise == pytest.approx(((x @ params["w"] - 3 * y) ** 2).sum() / 1990)
    wanted = posterior.noise * np.einsum("ni,ij,nj->n", x[:3], np.linalg.inv(x.T @ x), x[:3])
    assert error(posterior.outputs(x[:3])[1], wanted) < 1e-9


def test_a_network_is_less_sure_than_its_softmax_and_the_chunks_do_not_matter():
    net = snn.Network((6, 6, 1), (snn.Conv(2, 3), snn.BatchNorm(), snn.Tanh(), snn.Dense(3)))
    (_, x, y), params = tiny_problem(20), snn.init_params(KEY, net)
    one, other = (
        snn.laplace(
            snn.Objective(net, "cross-entropy", 1, b, 1), params, x, y, key=KEY, structure="kronecker"
        )
        for b in (20, 3)
    )
    assert one.log_evidence() == pytest.approx(other.log_evidence(), rel=1e-10)
    found, plain = one.probabilities(x), jax.nn.softmax(net(params, x))
    assert np.allclose(found.sum(1), 1)
    assert bool(jnp.all(found.max(1) < plain.max(1)))


def test_an_anchor_is_the_centre_of_the_regulariser_and_of_the_prior():
    params, x, y = ridge(30)
    anchor, shifted = {"w": jnp.ones((10, 1))}, y - x.sum(1, keepdims=True)
    moved = {"w": anchor["w"] + 0.5}, {"w": params["w"] + 0.5}
    problems = [
        (snn.Objective(linear, C=0.01, anchor=anchor), moved[0], x, y),
        (snn.Objective(linear, C=0.01), moved[1], x, shifted),
    ]
    found = [flat((snn.value_and_grad(*p), snn.laplace(*p, key=KEY).log_evidence())) for p in problems]
    assert error(*found) < 1e-10


@pytest.mark.parametrize(
    ("end", "order"), [("both", lambda v: -np.abs(v)), ("top", np.negative), ("bottom", np.positive)]
)
def test_the_hessians_extreme_eigenvalues(end, order):
    params, x, y = regression(30)
    theta, unflatten = ravel_pytree(params)
    matrix = jax.hessian(lambda t: jnp.mean(jnp.sum((deep(unflatten(t), x) - y) ** 2, 1)))(theta)
    values = np.linalg.eigvalsh(matrix)
    wanted = -np.sort(-values[np.argsort(order(values))[:14]])
    found = snn.spectrum(snn.Objective(deep, bsize=4), params, x, y, 14, key=KEY, of="hessian", end=end)
    assert error((found.values, found.trace), (wanted, values.sum())) < 1e-9
    assert (wanted.min() < 0) == (end != "top")
    vectors = np.asarray(jax.vmap(lambda v: ravel_pytree(v)[0])(found.vectors))
    assert error(vectors @ matrix, wanted[:, None] * vectors) < 1e-6


def deep(params, x):
    return jnp.tanh(jnp.tanh(x @ params["a"]) @ params["b"]) @ params["c"]


def regression(count):
    rng = np.random.default_rng(0)
    params = {"a": rng.normal(size=(2, 5)), "b": rng.normal(size=(5, 4)), "c": rng.normal(size=(4, 2))}
    return params, rng.normal(size=(count, 2)), rng.normal(size=(count, 2))


@pytest.mark.parametrize(("count", "structure"), [(40, None), (7, None), (40, "last-layer")])
def test_two_hidden_layers_have_the_dense_posterior(count, structure):
    (params, x, y), noise, C = regression(count), 1e-4, 3.0
    free = {"c": params["c"]} if structure else params
    theta, unflatten = ravel_pytree(free)

    def jacobian(x):
        return jax.jacfwd(lambda t: deep(params | unflatten(t), x).ravel())(theta)

    def precision(C):
        return jacobian(x).T @ jacobian(x) / noise + jnp.eye(len(theta)) / C

    def evidence(C):
        fit = -((deep(params, x) - y) ** 2).sum() / (2 * noise) - y.size / 2 * math.log(2 * math.pi * noise)
        return fit - theta @ theta / (2 * C) - jnp.linalg.slogdet(C * precision(C))[1] / 2

    def covariance(x):
        return jacobian(x) @ jnp.linalg.solve(precision(C), jacobian(x).T)

    posterior = snn.laplace(snn.Objective(deep, C=C, bsize=3), params, x, y, noise=noise, structure=structure)
    near_and_far = np.concatenate([x[:3], 9 * x[:3]])
    mean, variance = posterior.outputs(near_and_far)
    assert posterior.structure == (structure or "exact")
    assert error(mean, deep(params, near_and_far)) < 1e-12
    np.testing.assert_allclose(variance.ravel(), np.diag(covariance(near_and_far)), rtol=1e-8)
    assert error(posterior.covariance(near_and_far), covariance(near_and_far)) < 1e-8
    slope = jax.jit(jax.grad(lambda x: posterior.outputs(x)[1].sum()))(2 * x[:2])
    assert error(slope, jax.jit(jax.grad(lambda x: jnp.trace(covariance(x))))(2 * x[:2])) < 1e-7
    np.testing.assert_allclose(
        jax.jit(jax.value_and_grad(posterior.log_evidence))(0.7), jax.value_and_grad(evidence)(0.7), rtol=1e-8
    )

    draws = posterior.sample(KEY, 20_000)
    steps = np.concatenate([draws[name].reshape(20_000, -1) for name in free], 1) - np.asarray(theta)
    white = steps @ np.linalg.cholesky(precision(C))
    assert np.abs(white.T @ white / 20_000 - np.eye(len(theta))).max() < 0.04
    assert bool((draws["a"] == params["a"][None]).all()) == bool(structure)


def test_beyond_the_limit_the_default_is_kronecker_and_its_samples_match_its_variances(monkeypatch):
    monkeypatch.setattr(structures, "_MOST_SIDE", 10)
    params, x, y = regression(40)
    posterior = snn.laplace(snn.Objective(deep, C=0.1), params, x, y)
    steps = jax.tree.map(lambda draws, mean: draws - mean[None], posterior.sample(KEY, 20_000), params)
    changes = jax.vmap(lambda step: jax.jvp(lambda p: deep(p, x[:4]), (params,), (step,))[1])(steps)
    assert posterior.structure == "kronecker"
    np.testing.assert_allclose(changes.var(0), posterior.outputs(x[:4])[1], rtol=0.05)
