"""fast-newton's parts against oracles, and the whole on problems that are badly scaled."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import simplenn_jax as snn
from experiments.common import loop_for, until
from simplenn_jax.curvature.plane import curvature_along
from simplenn_jax.models.sites import anatomy
from simplenn_jax.objective.execution import mesh_of
from simplenn_jax.solvers import direction
from simplenn_jax.solvers.batches import Epoch, blocks_in_batch, first_whole_epoch
from simplenn_jax.solvers.plane_search import plane_search
from tests import oracle
from tests.cases import KEY, TINY, error, flat, linear, placed, ridge, stripes, tiny_problem
from tests.networks import random_like


@pytest.mark.parametrize("loss", ["mse", "cross-entropy"])
def test_the_plane_search_minimises_the_dense_model_on_its_plane(loss):
    (params, x, y), objective = tiny_problem(9), snn.Objective(TINY, loss, C=0.5, bsize=2)
    _, f, g, matrix = oracle.dense(functools.partial(oracle.forward, TINY.layers), params, x, y, loss, 0.5)
    matrix, rng = matrix + np.eye(len(g)) / (0.5 * 9), np.random.default_rng(0)
    d, previous = random_like(params, rng), random_like(params, rng)
    search = jax.jit(
        lambda *both: plane_search(
            objective, params, f, ravel_pytree(params)[1](g), [*both], placed(objective, x, y)
        )
    )
    # With no previous step, or one along the direction, the plane is a line.
    for second, basis in ((previous, [d, previous]), (jax.tree.map(jnp.zeros_like, d), [d]), (d, [d])):
        plane = np.stack([flat(v) for v in basis], 1)
        wanted = -plane @ np.linalg.solve(plane.T @ matrix @ plane, plane.T @ g)
        step, predicted = search(d, second)
        assert error(step, wanted) < 1e-10
        assert predicted == pytest.approx(g @ wanted + wanted @ matrix @ wanted / 2)


def test_a_sites_level_is_the_root_mean_square_of_its_outputs():
    (params, x, y), objective = tiny_problem(7), snn.Objective(TINY, bsize=2)
    levels = jax.jit(curvature_along)(objective, params, [params], placed(objective, x, y), None).levels
    z = oracle.forward(TINY.layers, params, x)
    assert levels["layer:dense1"] == pytest.approx(np.sqrt((z**2).mean()))


@hypothesis.settings(max_examples=12)
@hypothesis.given(st.integers(1, 70))
def test_the_batch_doubles_every_four_epochs_from_the_fifteenth(blocks):
    count = jax.jit(blocks_in_batch, static_argnums=2)
    for epoch in (0, 15, 18, 19, 23, 28, first_whole_epoch(blocks)):
        sizes = []
        while sum(sizes) < blocks:
            sizes.append(int(count(np.int32(epoch), np.int32(sum(sizes)), blocks)))
        wanted = min(int(2 ** max(0, (epoch - 15) / 4)), blocks)
        assert (sum(sizes), len(sizes)) == (blocks, blocks // wanted)
        assert min(sizes) >= wanted
    assert sizes == [blocks]


def test_an_epochs_batches_add_up_to_the_whole_gradient():
    (params, x, y), objective = ridge(23), snn.Objective(linear, C=np.inf)
    epoch = Epoch(placed(objective, x, y), KEY, jnp.int32(3), 5)
    batch = jax.jit(lambda first, count: epoch.gradient(objective, params, first, count, KEY))
    parts = [batch(np.int32(first), np.int32(count)) for first, count in ((0, 2), (2, 1), (3, 2))]
    assert [size for *_, size in parts] == [10, 5, 8]
    assert error(sum(int(size) * flat(g) for _, g, size in parts) / 23, -2 * x.T @ y / 23) < 1e-12


@pytest.mark.parametrize("shape", [(18, 5), (4, 9), (7, 1)])
def test_orthogonalising_maps_each_singular_value_by_the_quintic(shape):
    weight = np.random.default_rng(0).normal(size=shape)
    u, s, vt = np.linalg.svd(weight / np.linalg.norm(weight), full_matrices=False)
    for _ in range(3):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    assert error(direction.orthogonalised(1e-9 * weight), u * s @ vt / np.linalg.norm(s)) < 1e-10


def test_a_wide_matrix_is_orthogonalised_in_blocks(monkeypatch):
    weight = np.random.default_rng(0).normal(size=(5, 12)) * np.geomspace(1, 9, 5)[:, None]
    monkeypatch.setattr(direction, "_ROUNDS", direction._ROUNDS._replace(widest=3))
    found = direction.orthogonalised(weight)
    for rows in (slice(3), slice(3, 5)):
        assert (
            error(found[rows] / np.linalg.norm(found[rows]), direction.orthogonalised(weight[rows])) < 1e-10
        )


def test_each_weight_moves_by_its_share_on_any_number_of_devices():
    params, x, _ = tiny_problem(1)
    momentum, parts = random_like(params, np.random.default_rng(0)), anatomy(TINY, params, x[0])
    levels = {"layer:conv1": 2.0, "layer:dense1": 5.0}
    one, shared = (direction.direction(mesh_of(n), params, momentum, parts, levels)[0] for n in (1, None))
    kernels = [np.linalg.norm(params[place].kernel) for place in (0, 3)]
    wanted = [
        kernels[0],
        direction.VECTOR * 2 * 3**0.5,
        direction.HEAD * kernels[1],
        direction.VECTOR * 5 * 3**0.5,
    ]
    assert [np.linalg.norm(leaf) / direction.SHARE for leaf in jax.tree.leaves(one)] == pytest.approx(wanted)
    assert error(shared, one) < 1e-12


@pytest.mark.parametrize("epochs", [5, 40])
def test_regression_does_not_depend_on_the_scale_of_inputs_or_targets(float32, epochs):
    params, x, y = ridge(1000)

    def relative_loss(inputs, targets):
        fit = snn.fit(
            snn.Objective(linear, C=np.inf),
            snn.FastNewton(),
            params,
            inputs * x,
            targets * y,
            key=KEY,
            steps=epochs,
        )
        return fit.f / np.mean((targets * y) ** 2)

    plain = relative_loss(1, 1)
    assert plain < 0.03
    assert [relative_loss(*s) for s in ((1, 1e-4), (1, 1e4), (1e3, 1), (1e-3, 1))] == pytest.approx(
        [plain] * 4, rel=0.05
    )


@pytest.mark.parametrize("loss", ["mse", "cross-entropy"])
def test_a_deep_network_trains_on_inputs_of_any_size(float32, loss):
    net = snn.Network((6, 6, 1), (*[snn.Dense(16), snn.Relu()] * 7, snn.Dense(3)))
    data = snn.Dataset(*stripes(640))
    for scale in (0.255, 255, 25_500):
        assert (
            snn.train(data, net, "fast-newton", loss=loss, C=10, scale=scale, steps=20).accuracy(data) > 0.95
        )


def test_mse_does_not_stall_under_dropout_and_shifts(float32):
    net = snn.Network(
        (6, 6, 1),
        (
            snn.Conv(16, 3, padding=1),
            snn.Relu(),
            snn.Dropout(0.3),
            snn.Dense(32),
            snn.Relu(),
            snn.Dropout(0.5),
            snn.Dense(3),
        ),
    )
    data = snn.Dataset(*stripes(640))
    assert snn.train(data, net, "fast-newton", C=1, shift=1, steps=10).accuracy(data) > 0.95


def test_a_horizon_ends_the_run_and_leaves_the_first_steps_as_they_are():
    def run(horizon, last_step):
        params, *data = ridge(1000)
        loop = loop_for(
            snn.Objective(linear), snn.FastNewton(horizon=horizon), (params, KEY), data, steps=999
        )
        last = until(loop, last_step)
        return last.status, last.steps, flat(last.state.params).tobytes()

    assert run(100, 60) == run(5000, 60)
    assert run(100, 63) != run(5000, 63)
    assert run(100, 10**6)[:2] == ("iteration_limit", 100)
