import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import simplenn_jax as snn
from tests.cases import KEY, error, linear, ridge, stripes
from tests.models import modules

pytestmark = pytest.mark.usefixtures("as_users_have_it")


@pytest.mark.parametrize(
    ("solver", "rule"),
    [
        (snn.SGD(1e-3, 0.5, batch_size=3), optax.sgd(1e-3, 0.5)),
        (snn.Adam(0.1), optax.adam(0.1)),
        (snn.Optax(optax.adamw(0.1)), optax.adamw(0.1)),
    ],
)
def test_steps_are_those_of_a_plain_loop_on_batches_of_any_size(solver, rule):
    params, x, y = ridge(23)
    stepper = snn.stepper(snn.Objective(linear, C=0.5), solver, instances=1000)
    state, memory = stepper.init(params, KEY, x[:8], y[:8]), rule.init(params)
    for rows in np.array_split(np.arange(23), 3):
        state, info = stepper.step(state, x[rows], y[rows])
        f, gradient = jax.value_and_grad(
            lambda p, x, y: jnp.mean((x @ p["w"] - y) ** 2) + jnp.sum(p["w"] ** 2) / 1000
        )(params, x[rows], y[rows])
        updates, memory = rule.update(gradient, memory, params)
        params = optax.apply_updates(params, updates)
        assert error(info.f, f) < 1e-12
    assert error(stepper.params(state), params) < 1e-10


def test_vmap_of_a_loop_trains_several_values_of_C_and_keeps_its_branch():
    params, x, y = ridge(200)
    batches = [jnp.tile(a.reshape(2, 100, -1), (60, 1, 1)) for a in (x / x.std(0), y)]

    def train(C):
        stepper = snn.stepper(snn.Objective(linear, C=C), snn.FastNewton(), instances=200)
        state = stepper.init(params, KEY, batches[0][0], batches[1][0])
        return stepper.params(lax.scan(lambda state, batch: stepper.step(state, *batch), state, batches)[0])[
            "w"
        ]

    values, x = jnp.array([1e-3, 10.0]), x / x.std(0)
    program = jax.jit(jax.vmap(train)).lower(values)
    assert "stablehlo.case" in program.as_text()
    for C, found in zip(values, program.compile()(values), strict=True):
        assert error(found, np.linalg.solve(x.T @ x + np.eye(10) / (2 * C), x.T @ y)) < 0.05


def test_running_statistics_fit_the_weights_and_a_bad_batch_is_survived(float32):
    (model, params, predict), (x, y) = modules.wrapped("linen"), stripes(48)
    x = np.float32(x) + 500  # Far from the first statistics.
    stepper = snn.stepper(
        snn.Objective(model, "cross-entropy", C=1, group=8, devices=1), snn.FastNewton(), instances=48
    )
    state = stepper.init(params, KEY, x, y)
    for t in range(40):
        state, info = stepper.step(state, x * np.float32(np.nan if t == 36 else 1), y)
        assert bool(info.diverged) == (t == 36)
    assert (predict(model.unwrap(stepper.params(state)), x).argmax(1) == y).mean() > 0.9


def test_a_solver_without_a_step_on_a_batch_is_refused():
    class Whole(snn.Solver, abstract=True):
        name = "whole"

    with pytest.raises(snn.InputError, match="whole defines no `on_batch`"):
        snn.stepper(snn.Objective(linear), Whole(), instances=5)


def test_vmap_over_seeds_gives_each_seeds_own_run(float32):
    (model, params, _), (x, y) = modules.wrapped("linen"), stripes(16)
    stepper = snn.stepper(snn.Objective(model, group=4), snn.SGD(1e-3), instances=16)

    def train(key):
        state = stepper.init(params, key, x / 255, y)
        return stepper.params(lax.scan(lambda state, _: stepper.step(state, x / 255, y), state, length=2)[0])

    keys = jax.random.split(KEY)
    both = jax.jit(jax.vmap(train))(keys)
    first, second = (jax.tree.map(lambda leaf, i=i: leaf[i], both) for i in range(2))
    assert error(second, jax.jit(train)(keys[1])) < 1e-5 < error(second, first)
