import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import simplenn_jax as snn
from experiments.common import loop_for, until
from simplenn_jax.base import compiling
from tests.cases import KEY, TINY, error, flat, linear, ridge, tiny_problem, up_to
from tests.networks import EVERY_LAYER

SOLVERS = [
    snn.NewtonCG(20),
    snn.FastNewton(batch_size=16),
    snn.SGD(0.02, 0.5, batch_size=16),
    snn.Adam(0.01, batch_size=16),
]
each_solver = pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: solver.name)


def optimum(x, y, C):
    return np.linalg.solve(2 * x.T @ x + np.eye(x.shape[1]) / C, 2 * x.T @ y)


@each_solver
def test_devices_and_chunks_change_only_rounding(solver):
    one, *others = (
        snn.fit(
            snn.Objective(TINY, C=1, bsize=bsize, devices=up_to(devices)),
            solver,
            *tiny_problem(),
            key=KEY,
            steps=4,
        )
        for devices, bsize in ((1, 64), (2, 4), (3, 5))
    )
    assert one.history[-1]["f"] < one.history[0]["f"]
    assert max(error(other.params, one.params) for other in others) < 1e-8


@pytest.mark.parametrize(
    "solver", [*SOLVERS, snn.NewtonCG(20, product="recomputed", preconditioner="kronecker")]
)
def test_every_layer_type_trains_with_augmentation(solver):
    x, y = np.random.default_rng(0).normal(size=(24, 9, 8, 2)), np.arange(24) % 3
    objective, params = (
        snn.Objective(EVERY_LAYER, C=1, devices=1, augment=snn.Augment(True, 1)),
        snn.init_params(KEY, EVERY_LAYER),
    )
    fit = snn.fit(objective, solver, params, x, y, key=KEY, steps=4)
    assert fit.f < 0.95 * snn.fit(objective, solver, params, x, y, key=KEY, steps=0).f
    assert all(record["actred"] < 0 for record in fit.history if "actred" in record)


def test_many_settings_share_one_compilation():
    def run(C, damping, seed):
        return snn.fit(
            snn.Objective(linear, C=C),
            snn.NewtonCG(damping=damping),
            *ridge(),
            key=jax.random.key(seed),
            steps=1,
        ).f

    run(0.5, 1.0, 0)
    before = compiling._compile.cache_info().misses
    assert len({run(C, damping, 1) for C in (1, np.float32(2), np.inf) for damping in (0, 3.0)}) == 6
    assert compiling._compile.cache_info().misses == before


def test_the_same_key_gives_the_same_bits_under_either_threefry_setting():
    def run(partitionable, key):
        with jax.threefry_partitionable(partitionable):
            _, x, y = tiny_problem()
            objective = snn.Objective(TINY, C=1, bsize=64, devices=1)
            return flat(
                snn.fit(objective, SOLVERS[0], snn.init_params(KEY, TINY), x, y, key=key, steps=3).params
            ).tobytes()

    assert (
        run(True, KEY) == run(False, KEY) == run(True, jax.random.PRNGKey(0)) != run(True, jax.random.key(1))
    )


@pytest.mark.parametrize("solver", [snn.NewtonCG(GNsize=10**6, damping=0, xi=1e-3), snn.FastNewton()])
@pytest.mark.parametrize("C", [1.0, np.inf])
def test_a_quadratic_converges_to_its_optimum(solver, C):
    params, x, y = ridge()
    fit = snn.fit(snn.Objective(linear, C=C), solver, params, x, y, key=KEY, steps=500)
    assert fit.status == "converged"
    assert error(fit.params, optimum(x, y, C)) < 1e-6


@pytest.mark.parametrize(("count", "width"), [(200, 10), (1000, 30), (20_000, 50)])
def test_fast_newton_solves_ridge_regression_in_sixty_epochs(float32, count, width):
    params, x, y = ridge(count, width)
    fit = snn.fit(snn.Objective(linear, C=0.01), snn.FastNewton(), params, x, y, key=KEY, steps=60)
    assert error(fit.params, optimum(x, y, 0.01)) < 0.01


@pytest.mark.parametrize("solver", [snn.NewtonCG(), snn.FastNewton(batch_size=200)])
def test_a_zero_gradient_is_convergence(solver):
    params, x, y = ridge()
    fit = snn.fit(snn.Objective(linear), solver, params, x, 0 * y, key=KEY)
    assert (fit.status, fit.f, len(fit.history)) == ("converged", 0, 1)
    assert np.isfinite([value for value in fit.history[0].values() if value is not None]).all()


@pytest.mark.parametrize("solver", [snn.NewtonCG(damping=0), snn.FastNewton(damping=0)])
def test_no_decrease_keeps_the_weights_and_raises_the_damping(solver):
    def cliff(params, x):
        return linear(params, x) + jnp.where(params["w"].any(), jnp.nan, 0)

    params, x, y = ridge()
    fit = snn.fit(snn.Objective(cliff), solver, params, x, y, key=KEY)
    assert fit.status == "no_decrease"
    assert not flat(fit.params).any()
    assert 0 < fit.history[0]["lambda"] < fit.history[-1]["lambda"]


def test_a_subsample_of_one_without_damping_or_regulariser_runs():
    params, x, y = ridge()
    fit = snn.fit(
        snn.Objective(linear, C=np.inf), snn.NewtonCG(1, damping=0), params, x, y, key=KEY, steps=10
    )
    values = [np.mean(y**2), *(record["f"] for record in fit.history)]
    assert (np.diff(values) <= 0).all()
    assert values[-1] < 0.9 * values[0]


def test_divergence_keeps_the_last_finite_model():
    fit = snn.fit(snn.Objective(linear), snn.SGD(lr=5.0), *ridge(), key=KEY, steps=500)
    assert fit.status == "diverged"
    assert "lower learning rate" in fit.status.message
    assert np.isfinite([*flat(fit.params), fit.f]).all()


def test_the_kronecker_preconditioner_saves_cg_steps():
    (_, x, y), net = ridge(), snn.Network((10, 1, 1), (snn.Dense(1),))

    def steps(preconditioner):
        solver = snn.NewtonCG(200, xi=1e-6, preconditioner=preconditioner)
        fit = snn.fit(
            snn.Objective(net), solver, snn.init_params(KEY, net), x[..., None, None], y, key=KEY, steps=1
        )
        return fit.history[0]["cg_steps"]

    # For one linear layer the factors are exact.
    assert (steps("kronecker"), steps(None) > 8) == (1, True)


@pytest.mark.parametrize(
    "solver", [snn.SGD(1e-3, 0.6, decay=0.5, batch_size=200), snn.Adam(0.1, decay=0.5, batch_size=200)]
)
def test_first_order_updates_follow_their_formulas(solver):
    params, x, y = ridge()
    w, v, second = np.zeros((10, 1)), 0, 0
    for t in range(1, 5):
        g, rate = w / (0.01 * 200) + 2 * x.T @ (x @ w - y) / 200, solver.lr / (1 + 0.5 * (t - 1))
        if solver.name == "sgd":
            w = w + (v := 0.6 * v - rate * g)
        else:
            v, second = 0.9 * v + 0.1 * g, 0.999 * second + 0.001 * g**2
            w = w - rate * v / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.999**t)) + 1e-8)
    assert (
        error(snn.fit(snn.Objective(linear, C=0.01), solver, params, x, y, key=KEY, steps=4).params, w) < 1e-9
    )


def test_an_epoch_visits_each_instance_once():
    # Each instance has a weight of its own, which moves only when that instance is visited.
    objective = snn.Objective(linear, lambda z, y: z[0], C=np.inf)
    fit = snn.fit(
        objective,
        snn.SGD(4.0, batch_size=4),
        {"w": jnp.zeros((11, 1))},
        np.eye(11),
        np.zeros(11),
        key=KEY,
        steps=1,
    )
    assert sorted(flat(fit.params)) == pytest.approx([-4 / 3] * 3 + [-1] * 8)


@pytest.mark.parametrize("solver", [*SOLVERS, snn.NewtonCG(20, product="stored")])
def test_any_model_with_a_loss_of_ones_own(solver):
    def model(params, x):
        return jnp.tanh(x @ params["layers"][0]) @ params["layers"][1] * params["gain"]

    rng = np.random.default_rng(0)
    params = {"layers": [rng.normal(size=(3, 6)), rng.normal(size=6) / 9], "gain": np.float64(1)}
    x = rng.normal(size=(64, 3))
    objective = snn.Objective(model, lambda z, y: jnp.log(jnp.cosh(z - y)), C=100)
    assert snn.fit(objective, solver, params, x, x[:, 0] - x[:, 1], key=KEY, steps=80).f < 0.05


@pytest.mark.parametrize(
    ("change", "y", "message"),
    [
        ({"model": lambda p, x: linear(p, x).sum()}, (200, 1), r"\(2, 10\).*not \(\)"),
        ({"model": lambda p, x: p["w"] @ x}, (200, 1), r"batch of shape \(2, 10\)"),
        ({"loss": lambda z, y: z - y}, (200, 1), r"scalar, not shape \(1,\)"),
        ({}, (200, 3), r"\(200, 1\).*\(200, 3\)"),
        ({}, (199, 1), r"x has shape \(200, 10\), y has shape \(199, 1\)"),
    ],
)
def test_wrong_shapes_are_named(change, y, message):
    params, x, _ = ridge()
    with pytest.raises(snn.InputError, match=message):
        snn.fit(
            dataclasses.replace(snn.Objective(linear), **change),
            snn.FastNewton(),
            params,
            x,
            np.zeros(y),
            key=KEY,
        )


def test_class_indices_out_of_range_are_refused():
    params, x, y = tiny_problem()
    with pytest.raises(snn.InputError, match="run from 1 to 3"):
        snn.fit(snn.Objective(TINY), snn.Adam(), params, x, y + 1, key=KEY)


def test_the_best_weights_on_validation_data_are_returned():
    params, x, y = ridge()
    fit = snn.fit(snn.Objective(linear), snn.SGD(1e-4), params, x, y, key=KEY, steps=40, val=(x, -y))
    assert fit.f == fit.history[0]["f"] > fit.history[-1]["f"]


def test_a_callback_can_stop_the_run():
    fit = snn.fit(
        snn.Objective(linear), snn.SGD(1e-4), *ridge(), key=KEY, callback=lambda r: r["iteration"] == 3
    )
    assert (fit.status, len(fit.history)) == ("stopped", 3)


def test_a_run_holds_no_state_but_its_latest(float32):
    x, y = np.ones((8, 37), np.float32), np.ones((8, 3), np.float32)
    counts = []

    def count(record):
        buffers = [a.addressable_data(0) for a in jax.live_arrays() if a.shape == (37, 3)]
        counts.append(len({buffer.unsafe_buffer_pointer() for buffer in buffers}))

    objective = snn.Objective(lambda w, x: x @ w, devices=1)
    snn.fit(objective, snn.FastNewton(), np.ones((37, 3), np.float32), x, y, key=KEY, steps=4, callback=count)
    # The first weights, the latest ones, their average and the momentum.
    assert counts == [4] * 4


def test_a_time_limit_ends_a_run_inside_an_epoch():
    params, x, y = ridge(2000)
    loop = loop_for(snn.Objective(linear), snn.FastNewton(batch_size=8), (params, KEY), (x, y), time_max=5)

    def a_tenth_of_a_second_per_step(program, stage, objective, state, *rest):
        result = program(stage, objective, state, *rest)
        return result, 0.1 * int(result[0].progress.steps - state.progress.steps)

    first = loop.begun(lambda program, *args: (program(*args), 0.0))
    *_, last = loop.snapshots(first, a_tenth_of_a_second_per_step)
    logbook = loop.closed(last).logbook
    assert (last.status, len(logbook.history), last.iteration) == ("time_limit", 1, 0)
    assert 5 <= logbook.seconds < 5.15
    assert logbook.f < 0.2 * np.mean(y**2)


@pytest.mark.parametrize("solver", SOLVERS[:2])
def test_streamed_data_gives_the_same_run(solver):
    (params, x, y), objective = tiny_problem(), snn.Objective(TINY, C=1, bsize=4, devices=up_to(2))
    loop = loop_for(objective, solver, (params, KEY), (x, y), steps=2, chunk=4, devices=up_to(2), stream=True)
    assert loop.data.x is None
    held = snn.fit(objective, solver, params, x, y, key=KEY, steps=2)
    assert error(until(loop, 99).logbook.best, held.params) < 1e-9


@pytest.mark.parametrize("free", [False, True])
def test_an_optax_transformation_follows_its_own_loop(free):
    (params, x, y), objective = ridge(), snn.Objective(linear, C=np.inf)
    optimiser = optax.contrib.schedule_free_adamw(0.05) if free else optax.adamw(0.05, weight_decay=0.3)
    with jax.numpy_dtype_promotion("standard"):
        fit = snn.fit(objective, snn.Optax(optimiser, batch_size=200), params, x, y, key=KEY, steps=5)
        state = optimiser.init(params)
        for _ in range(5):
            updates, state = optimiser.update({"w": 2 * x.T @ (x @ params["w"] - y) / 200}, state, params)
            params = optax.apply_updates(params, updates)
        assert (
            error(fit.params, optax.contrib.schedule_free_eval_params(state, params) if free else params)
            < 1e-6
        )
    with pytest.raises(snn.InputError, match="snn.Optax"):
        snn.fit(objective, optimiser, params, x, y, key=KEY)


@pytest.mark.parametrize(
    "optimiser",
    [
        optax.contrib.sam(optax.adam(0.1), optax.chain(optax.contrib.normalize(), optax.sgd(0.01))),
        optax.contrib.sam(optax.adam(0.1), optax.sgd(1e-4), opaque_mode=True),
        optax.contrib.sophia(0.1, update_interval=1),
        optax.lookahead(optax.adam(0.1), 3, 0.5),
        optax.MultiSteps(optax.adam(0.1), 2),
    ],
)
def test_optax_transformations_that_ask_for_more_than_a_gradient(optimiser, as_users_have_it):
    params, x, y = ridge()
    fit = snn.fit(snn.Objective(linear, devices=1), snn.Optax(optimiser, 20), params, x, y, key=KEY, steps=12)
    assert fit.f < 0.1 * np.mean(y**2)
