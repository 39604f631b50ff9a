"""Pytrees as inputs, targets and outputs; weights of instances; labels of pixels; paired augmentation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import simplenn_jax as snn
from simplenn_jax.curvature import factors
from simplenn_jax.objective.api import placed
from simplenn_jax.objective.augment import augmented
from tests.cases import KEY, error, flat

pytestmark = pytest.mark.usefixtures("as_users_have_it")
RNG = np.random.default_rng(0)
X = {"numbers": RNG.normal(size=(23, 4)), "token": RNG.integers(0, 5, 23)}
Y = {"first": RNG.normal(size=(23, 2)), "second": RNG.normal(size=23)}
PARAMS = {"a": RNG.normal(size=(4, 3)), "b": RNG.normal(size=(3, 3)), "table": RNG.normal(size=(5, 3))}
WEIGHTS = RNG.integers(0, 3, 23)


def joined(params, x):
    return jnp.tanh(x["numbers"] @ params["a"] + params["table"][x["token"]]) @ params["b"]


def two_heads(params, x):
    z = joined(params, x)
    return {"first": z[:, :2], "second": z[:, 2]}


def squares(z, y):
    return jnp.sum((z["first"] - y["first"]) ** 2) + (z["second"] - y["second"]) ** 2


@pytest.mark.parametrize("loss", ["mse", squares])
@pytest.mark.parametrize("product", ["stored", "linearised"])
def test_pytrees_give_the_dense_value_gradient_and_product(loss, product):
    objective = snn.Objective(two_heads, loss, bsize=5)
    wanted = jax.value_and_grad(lambda p: jax.vmap(squares)(two_heads(p, X), Y).mean())(PARAMS)
    assert error(snn.value_and_grad(objective, PARAMS, X, Y), wanted) < 1e-12
    _, push = jax.linearize(lambda p: joined(p, X), PARAMS)
    dense = jax.linear_transpose(push, PARAMS)(2 * push(PARAMS) / 23)
    assert error(snn.gauss_newton(objective, PARAMS, X, Y, product=product)(PARAMS), dense) < 1e-12


@pytest.mark.parametrize(
    "solver",
    [snn.NewtonCG(), snn.FastNewton(), snn.Adam(0.05), snn.LevenbergMarquardt()],
    ids=lambda s: s.name,
)
def test_every_solver_takes_pytrees_weights_and_metrics_in_fit_and_stepper(solver, tmp_path):
    objective = snn.Objective(two_heads)

    def f(params):
        return np.average(jax.vmap(squares)(two_heads(params, X), Y), weights=WEIGHTS)

    options = {
        "key": KEY,
        "weights": WEIGHTS,
        "metrics": lambda p: {"own": f(p)},
        "out": tmp_path,
        "resume": True,
    }
    fit = snn.fit(objective, solver, PARAMS, X, Y, steps=3, **options)
    assert [r["own"] for r in fit.history] == pytest.approx([r["f"] for r in fit.history], rel=1e-10)
    assert fit.f < 0.99 * f(PARAMS)
    with pytest.raises(snn.InputError, match="training data"):
        snn.fit(objective, solver, PARAMS, X, Y, steps=4, **options | {"weights": WEIGHTS[::-1]})
    stepper = snn.stepper(objective, solver, instances=23)
    state = stepper.init(PARAMS, KEY, X, Y)
    state, info = stepper.step(state, X, Y, WEIGHTS)
    assert info.f == pytest.approx(f(PARAMS))
    state, _ = stepper.step(state, X, Y, WEIGHTS)
    assert f(stepper.params(state)) < f(PARAMS)
    spoilt, info = stepper.step(state, X | {"numbers": np.nan * X["numbers"]}, Y, WEIGHTS)
    assert info.diverged
    assert np.isfinite(flat(stepper.params(spoilt))).all()


def test_a_weight_of_two_repeats_an_instance_and_one_of_zero_drops_it():
    objective, labels = snn.Objective(joined, "cross-entropy", C=np.inf, bsize=4), X["token"] % 3

    def everything(x, y, weights):
        *problem, data = placed(objective, PARAMS, x, y, weights)
        return (
            snn.value_and_grad(objective, PARAMS, x, y, weights=weights),
            snn.gauss_newton(objective, PARAMS, x, y, weights=weights)(PARAMS),
            jax.jit(factors.estimate, static_argnames="exact")(*problem, data, KEY, None, exact=True),
        )

    repeated = jax.tree.map(lambda array: np.repeat(array, WEIGHTS, 0), (X, labels))
    for got, wanted in zip(everything(X, labels, WEIGHTS), everything(*repeated, None), strict=True):
        assert error(got, wanted) < 1e-12


def per_pixel(params, x):
    return x @ params


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_cross_entropy_sums_over_the_pixels_that_have_a_label(smoothing):
    x, y, params = RNG.normal(size=(7, 4, 5, 2)), RNG.integers(-2, 3, (7, 4, 5)), RNG.normal(size=(2, 3))

    def f(params):
        targets = optax.smooth_labels(jax.nn.one_hot(y, 3), smoothing)
        return jnp.sum(optax.softmax_cross_entropy(x @ params, targets) * (y >= 0)) / 7

    objective = snn.Objective(per_pixel, "cross-entropy", C=np.inf, smoothing=smoothing)
    assert error(snn.value_and_grad(objective, params, x, y), jax.value_and_grad(f)(params)) < 1e-12
    hessian_times = jax.jvp(jax.grad(f), (params,), (params,))[1]
    assert error(snn.gauss_newton(objective, params, x, y)(params), hessian_times) < 1e-12


def flipped(key, x, y):
    return jax.tree.map(lambda a: jnp.where(jax.random.bernoulli(key), a[:, ::-1], a), (x, y))


@pytest.mark.parametrize("augment", [flipped, snn.Augment(flip=True, shift=1)])
def test_labels_move_with_their_pixels(augment):
    y = RNG.integers(0, 3, (9, 4, 5)).astype(np.uint8)
    x, moved = augmented(augment, jax.random.split(KEY, 9), y[..., None] + 1.0, y, jnp.arange(9), None)
    np.testing.assert_array_equal(x[..., 0] - 1, moved)
    assert (moved != y).any()
    objective = snn.Objective(per_pixel, "cross-entropy", C=np.inf, augment=augment)
    assert snn.value_and_grad(objective, 50 * np.eye(3), np.eye(3)[y], y, key=KEY)[0] < 1e-12


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": X | {"token": X["token"][:5]}}, r"x.token has shape \(5,\)"),
        ({"x": X | {"numbers": np.inf * X["numbers"]}}, "of x.numbers is NaN or infinite"),
        ({"y": Y["first"]}, "needs targets like the outputs"),
        ({"weights": -WEIGHTS}, "none negative"),
        ({"weights": WEIGHTS[1:]}, "each of 23"),
        ({"metrics": lambda params: 1.0}, "dict of numbers"),
        ({"metrics": lambda params: {"m": np.ones(2)}}, "m must be one number"),
        ({"metrics": lambda params: {"f": 1}}, "cannot be named 'f'"),
        ({"objective": snn.Objective(two_heads, augment=lambda key, x, y: x)}, r"must give \(x, y\)"),
    ],
)
def test_bad_input_names_its_cause(change, cause):
    given = {"objective": snn.Objective(two_heads), "x": X, "y": Y} | change
    with pytest.raises(snn.InputError, match=cause):
        snn.fit(solver=snn.SGD(), params=PARAMS, key=KEY, steps=1, **given)
