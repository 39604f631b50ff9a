"""Discovered models against plain autodiff of the user's own function."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

import simplenn_jax as snn
from simplenn_jax.base.backend import Backend, tracing_for
from simplenn_jax.curvature import factors
from simplenn_jax.models.sites import anatomy
from simplenn_jax.objective.objective import for_inputs, model_of
from tests.cases import KEY, TINY, error, flat, placed, tiny_problem

pytestmark = pytest.mark.usefixtures("as_users_have_it")


def drawn(dtype=np.float64, **shapes):
    rng = np.random.default_rng(0)
    return {name: jnp.asarray(rng.normal(size=shape) / 2, dtype) for name, shape in shapes.items()}


def compare(apply, params, instance, dtype=np.float64, forms=("stored", "linearised")):
    """Checks f, the gradient and the products, and gives the parts that were found."""
    x, objective = drawn(dtype, x=(5, *instance))["x"], snn.Objective(apply, C=np.inf, bsize=2, devices=1)
    y, v = jnp.ones_like(jax.eval_shape(apply, params, x)), jax.tree.map(jnp.cos, params)

    @jax.jit
    def plain(params):
        z, pull = jax.vjp(lambda p: apply(p, x), params)
        product = pull(2 * jax.jvp(lambda p: apply(p, x), (params,), (v,))[1] / 5)
        return jnp.sum((z - y) ** 2) / 5, pull(2 * (z - y) / 5), *[product] * len(forms)

    @jax.jit
    def ours(params):
        products = [snn.gauss_newton(objective, params, x, y, product=form)(v) for form in forms]
        return *snn.value_and_grad(objective, params, x, y), *products

    with jax.default_matmul_precision("highest"):
        for got, wanted in zip(ours(params), plain(params), strict=True):
            assert error(got, wanted) < (1e-10 if dtype == np.float64 else 1e-4)
    return anatomy(model_of(for_inputs(objective, params, x)), params, x[0])


@st.composite
def convolutions(draw):
    rank, square = draw(st.sampled_from([1, 2, 2, 2, 3])), draw(st.booleans())

    def each(low, high):
        return (
            [draw(st.integers(low, high))] * rank
            if square
            else [draw(st.integers(low, high)) for _ in range(rank)]
        )

    letters = "XYZ"[:rank]
    layout = ["".join(draw(st.permutations(ends + letters))) for ends in ("NC", "IO", "NC")]
    groups, inputs, outputs = (draw(st.integers(1, most)) for most in (3, 2, 2))
    sizes = dict(zip(letters, each(1, 3 if rank < 3 else 2), strict=True)) | {
        "I": inputs,
        "O": groups * outputs,
    }
    lengths = dict(zip(letters, each(4, 7), strict=True)) | {"C": groups * inputs}
    geometry = each(1, 3), list(zip(each(-1, 2), each(0, 2), strict=True)), each(1, 2), each(1, 2)
    return layout, sizes, lengths, geometry, groups


@settings(max_examples=14)
@given(convolutions(), st.sampled_from(["cpu", "cpu", "gpu"]))
def test_any_convolution(case, platform):
    layout, sizes, lengths, geometry, groups = case
    params = drawn(kernel=[sizes[axis] for axis in layout[1]], bias=sizes["O"])

    def apply(params, x):
        x = jnp.moveaxis(x, 0, layout[0].index("N"))
        y = lax.conv_general_dilated(x, params["kernel"], *geometry, tuple(layout), groups)
        y += params["bias"].reshape([-1 if axis == "C" else 1 for axis in layout[2]])
        return jnp.tanh(jnp.moveaxis(y, layout[2].index("N"), 0))

    instance = [lengths[axis] for axis in layout[0] if axis != "N"]
    assume(jax.eval_shape(apply, params, np.zeros((1, *instance))).size)
    with tracing_for(Backend(platform)):
        (site,), others, *_ = compare(apply, params, instance)
    assert (site.paths, others) == (("kernel", "bias"), ())
    x = drawn(x=(2, *site.input_shape))["x"]
    matrix, rows = site.roles["kernel"].matrix(params["kernel"]), site.operation.kronecker_inputs(x)
    wanted = site.operation.linear(site.operation.prepare((params["kernel"], None), ()), x, None)[0]
    products = jnp.einsum(
        "rgi,igo->rgo", rows.reshape(-1, groups, len(matrix)), matrix.reshape(len(matrix), groups, -1)
    )
    assert np.allclose(flat(products), flat(wanted))


@settings(max_examples=10)
@given(
    st.tuples(st.sampled_from([1, 3, 5]), st.sampled_from([1, 1, 2]), st.sampled_from(["SAME", "VALID"])),
    st.sampled_from([(2, 2), (2, 2), (3, 3), (2, 1), (3, 2)]),
    st.sampled_from([(2, 2), (2, 2), (3, 3), (1, 2)]),
    st.sampled_from(["VALID", "VALID", "SAME"]),
    st.sampled_from([(lax.max, -np.inf), (lax.max, -np.inf), (lax.add, 0.0)]),
    st.sampled_from([(np.float32, 2), (np.float32, 5), (np.float64, 2)]),
)
def test_a_convolution_with_any_pooling(convolution, window, strides, padding, monoid, kind):
    (size, stride, edge), (dtype, channels) = convolution, kind

    def apply(params, x):
        y = lax.conv_general_dilated(
            x, params["kernel"], (stride,) * 2, edge, None, None, ("NHWC", "HWIO", "NHWC")
        )
        y = jax.nn.relu(y + params["bias"])
        return lax.reduce_window(y, *monoid[::-1], (1, *window, 1), (1, *strides, 1), padding)

    params = drawn(dtype, kernel=(size, size, channels, 3), bias=3)
    assert len(compare(apply, params, (9, 10, channels), dtype, ("stored",)).sites) == 1


@jax.custom_jvp
def honest(w, x):
    return x @ w


@jax.custom_jvp
def halved(w, x):
    return x @ w


honest.defjvp(lambda at, by: (honest(*at), by[1] @ at[0] + at[1] @ by[0]))
halved.defjvp(lambda at, by: (halved(*at), by[1] @ at[0] + at[1] @ by[0] / 2))


def normalised(p, x):
    return (x - x.mean(-1, keepdims=True)) * (lax.rsqrt(x.var(-1, keepdims=True) + 1) * p["b"]) + p["c"]


# A function of tokens (n, 3, 4), and the weights of each site that it has.
FUNCTIONS = {
    "tokens": (lambda p, x: jnp.tanh(x @ p["w"] + p["b"]), ["wb"]),
    "weight first": (lambda p, x: jnp.einsum("oi,nti->nto", p["w"], x) + p["b"], ["wb"]),
    "heads": (
        lambda p, x: jnp.einsum("nthd,dho->nto", x.reshape(-1, 3, 2, 2), p["w"].reshape(2, 2, 4)),
        ["w"],
    ),
    "twice": (lambda p, x: jnp.tanh(x @ p["w"] + p["b"]) @ p["w"].T + p["c"], ["wb", "wc"]),
    "calls": (jax.jit(jax.checkpoint(jax.vmap(lambda p, x: jnp.sin(x @ p["w"]), (None, 0)))), ["w"]),
    "plain rule": (lambda p, x: jax.nn.softplus(honest(p["w"], x)), ["w"]),
    "another rule": (lambda p, x: halved(p["w"], x) * p["b"], ["b"]),
    "scale": (normalised, ["bc"]),
    "also elsewhere": (lambda p, x: (x @ p["w"]) * jnp.sum(p["w"] ** 2) + p["b"], ["b"]),
    "read before the bias": (lambda p, x: (y := x @ p["w"]) * jnp.tanh(y + p["b"]), ["w", "b"]),
    "bias of tokens": (lambda p, x: x @ p["w"] + p["w"][:3, :1], []),
    "in a loop": (lambda p, x: lax.scan(lambda x, b: (jnp.tanh(x @ p["w"] + b), None), x, p["b"])[0], []),
    "squeezed": (lambda p, x: (x.mean(1) @ p["b"][:, None]).squeeze(), ["b"]),
    "computed kernel": (lambda p, x: lax.conv(x, jnp.tanh(p["w"])[:, :3, None], (1,), "SAME"), []),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_dense_layers_biases_and_scales(name):
    apply, wanted = FUNCTIONS[name]
    parts = compare(apply, drawn(w=(4, 4), b=4, c=4), (3, 4))
    assert ["".join(filter(None, site.paths)) for site in parts.sites] == wanted


def test_a_grouped_convolution_has_one_output_factor_per_group():
    def apply(p, x):
        return lax.conv_general_dilated(x, p["k"], (1,), "VALID", feature_group_count=2).sum((1, 2))

    params, x = drawn(k=(6, 2, 3)), np.asarray(drawn(x=(7, 4, 3))["x"])
    objective = for_inputs(snn.Objective(apply, devices=1), params, x)
    found = jax.jit(factors.estimate)(objective, params, placed(objective, x, np.zeros(7)), KEY, None)["k"]
    rows = x.reshape(14, 2, 3).swapaxes(1, 2).reshape(14, 6)
    assert error((found.inputs, found.outputs), (rows.T @ rows / 14, np.full((2, 3, 3), 2))) < 1e-12


def test_what_each_weight_got_is_said_once_and_a_line_at_a_time(caplog, monkeypatch):
    params, x = drawn(w=(4, 2), b=2, c=2, s=2), np.ones((3, 4))
    objective = snn.Objective(lambda p, x: jnp.tanh(x @ p["w"] + p["b"]) * p["s"] / p["c"])
    # An earlier test of the command line may have given the logger handlers of its own.
    monkeypatch.setattr(logging.getLogger("simplenn_jax"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("simplenn_jax"), "propagate", False)
    with caplog.at_level(logging.INFO, "simplenn_jax"):
        for _ in range(2):
            for_inputs(objective, params, x)
    wanted = (
        "b: bias, Kronecker factors",
        "c: not recognised, diagonal",
        "s: scale, diagonal",
        "w: dense, Kronecker factors",
    )
    assert tuple(line.strip() for line in caplog.messages[1:]) == wanted


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - x.mean(0),
        lambda x: x[::-1],
        lambda x: jnp.roll(x, 1, 0),
        lambda x: jnp.cumsum(x, 0),
        lambda x: x @ x.T @ x,
        lambda x: x / len(x),
        lambda x: lax.scan(lambda x, _: (x - x.max(0), None), x, length=2)[0],
        lambda x: lax.scan(lambda last, row: (row, row + last), jnp.zeros(4), x)[1],
    ],
)
def test_instances_that_affect_one_another_are_refused(mix):
    with pytest.raises(snn.InputError, match="snn.wrap"):
        for_inputs(snn.Objective(lambda p, x: mix(x) @ p["w"]), drawn(w=(4, 2)), np.ones((5, 4)))


@pytest.mark.filterwarnings("error::simplenn_jax.InputWarning")
def test_a_loop_over_instances_that_carries_nothing_is_not_reported():
    objective = snn.Objective(lambda p, x: lax.map(jnp.tanh, x) @ p["w"])
    assert for_inputs(objective, drawn(w=(4, 2)), np.ones((5, 4))).model.group == 1


def test_a_function_of_our_own_kernels_is_left_whole():
    params, x, y = tiny_problem()
    ours, theirs = (
        snn.value_and_grad(snn.Objective(m), params, x, y) for m in (TINY, lambda p, x: TINY(p, x))
    )
    assert error(ours, theirs) < 1e-12


def test_custom_vjp_names_the_solvers_that_work():
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -1, 1),))
    params, x, y = drawn(w=(4, 2)), np.asarray(drawn(x=(9, 4))["x"]), np.zeros((9, 2))
    objective = snn.Objective(lambda p, x: clip(x @ p["w"]), C=1, devices=1)
    with pytest.raises(snn.InputError, match="custom_vjp.*SGD, Adam, Optax"):
        snn.fit(objective, snn.FastNewton(), params, x, y, key=KEY)
    for solver in snn.NewtonCG(9, product="stored"), snn.Optax(optax.sgd(0.1)):
        first, last = snn.fit(objective, solver, params, x, y, key=KEY, steps=2).history
        assert last["f"] < first["f"]
    assert model_of(for_inputs(snn.Objective(lambda p, x: clip(x) @ p["w"]), params, x)).has_forward_mode


def test_validation_inputs_may_have_another_size():
    objective, params = snn.Objective(lambda p, x: (x @ p["w"]).mean(1), devices=1), drawn(w=(4, 2))
    x, y = np.ones((4, 3, 4)), np.ones((4, 2))
    fit = snn.fit(objective, snn.SGD(), params, x, y, key=KEY, steps=1, val=(x[:, :2], y))
    assert fit.history[0]["val_loss"] == pytest.approx(np.sum((fit.params["w"].sum(0) - 1) ** 2))
