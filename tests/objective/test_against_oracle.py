"""Every fast path against the dense oracle, over random geometries."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import simplenn_jax as snn
from simplenn_jax.config.solvers import PRODUCTS
from simplenn_jax.kernels.compiled import why_missing
from simplenn_jax.kernels.convolution import FORMS
from simplenn_jax.kernels.windows import Geometry
from simplenn_jax.models.network.layer import LAYER_TYPES
from tests import oracle
from tests.cases import KEY, TINY, error, flat, tiny_problem, up_to
from tests.networks import EVERY_LAYER, networks, random_like


def check(net, loss, count, bsize, devices, dtype, tolerance, x=None):
    rng = np.random.default_rng(count)
    shapes = jax.eval_shape(lambda: snn.init_params(KEY, net, dtype))
    params, v = random_like(shapes, rng), random_like(shapes, rng)
    x = rng.normal(size=(count, *net.input_shape)).astype(dtype) if x is None else x
    y = rng.integers(0, net.outputs, count)
    _, f, gradient, matrix = oracle.dense(
        functools.partial(oracle.forward, net.layers), params, x, y, loss, 0.5
    )
    objective = snn.Objective(net, loss, C=0.5, bsize=bsize, devices=up_to(devices))
    got = snn.value_and_grad(objective, params, x, y)
    assert got[0].dtype == dtype
    assert error(got[0], f) < tolerance
    assert error(got[1], gradient) < tolerance
    for product in PRODUCTS:
        assert (
            error(snn.gauss_newton(objective, params, x, y, product=product)(v), matrix @ flat(v)) < tolerance
        )


@hypothesis.settings(max_examples=6)
@hypothesis.given(
    networks(),
    st.sampled_from(["mse", "cross-entropy"]),
    st.integers(1, 11),
    st.integers(1, 5),
    st.integers(1, 3),
)
@hypothesis.example(EVERY_LAYER, "cross-entropy", 7, 2, 3)
@hypothesis.example(snn.Network((2, 3, 1), (snn.Dense(2),)), "mse", 2, 5, 3)
def test_random_networks(net, loss, count, bsize, devices):
    check(net, loss, count, bsize, devices, np.float64, 1e-11)


def test_the_example_holds_every_layer_type_without_state():
    ours = {kind for kind, layer in LAYER_TYPES.items() if layer.__module__.startswith("simplenn_jax")}
    nested = [
        inner
        for layer in EVERY_LAYER.layers
        for part in ("layers", "shortcut")
        for inner in getattr(layer, part, ())
    ]
    assert {layer.kind for layer in (*EVERY_LAYER.layers, *nested)} == ours - {"batchnorm", "whiten"}


def test_float32_forms_in_a_whole_network(float32):
    pooled = (snn.Relu(), snn.MaxPool(2))
    layers = (
        snn.Conv(5, 3, padding=1),
        *pooled,
        snn.Conv(5, 3, padding=1),
        snn.Relu(),
        snn.Conv(3, 3, padding=1),
        *pooled,
    )
    check(snn.Network((10, 11, 2), (*layers, snn.Dense(3))), "mse", 7, 3, 2, np.float32, 1e-5)


def test_pooling_ties_have_one_winner():
    x = np.ones((4, 6, 6, 1))
    x[:, 3:, 2:] = np.arange(4)[:, None, None, None]
    check(
        snn.Network((6, 6, 1), (snn.Conv(2, 1), snn.Conv(2, 2), *TINY.layers[1:])),
        "mse",
        4,
        2,
        1,
        np.float64,
        1e-11,
        x,
    )


@pytest.mark.parametrize("form", FORMS)
@hypothesis.settings(max_examples=6)
@hypothesis.given(
    st.integers(1, 5),
    st.integers(1, 3),
    st.integers(0, 3),
    st.integers(1, 2),
    st.integers(8, 11),
    st.integers(8, 11),
)
def test_each_form_of_convolution(form, size, stride, padding, pool, rows, columns):
    if form == "compiled" and (cause := why_missing()):
        pytest.skip(cause)
    geometry = Geometry(*{"winograd": (3, 1), "rounded": (size, 1)}.get(form, (size, stride)), padding, pool)
    geometry = Geometry(3, 1, 1, pool) if form == "winograd_large" else geometry
    rng = np.random.default_rng(size)
    x = rng.normal(size=(2, rows, columns, 2)).astype(np.float32)
    kernel = rng.normal(size=(geometry.size, geometry.size, 2, 3)).astype(np.float32)
    if form == "rounded":  # Operands that bfloat16 holds exactly leave only the cotangent to be rounded.
        x, kernel = (a.astype(jnp.bfloat16).astype(np.float32) for a in (x, kernel))
    layers = snn.Conv(3, *geometry[:3]), snn.MaxPool(pool)

    def ours(kernel, x):
        return FORMS[form].apply(FORMS[form].prepare(kernel, geometry), None, x, None, geometry)[0]

    def obvious(kernel, x):
        return oracle.forward(layers, [(kernel, jnp.zeros(3, jnp.float32)), ()], x)

    def with_derivatives(function):
        return jax.jit(
            lambda *a: (function(*a), jax.grad(lambda *a: jnp.sin(function(*a)).sum(), (0, 1))(*a))
        )(kernel, x)

    assert error(with_derivatives(ours), with_derivatives(obvious)) < (4e-3 if form == "rounded" else 1e-4)


def test_dropout_and_augmentation_depend_on_key_and_instance_alone():
    net = snn.Network((6, 6, 1), (*TINY.layers[:3], snn.Dropout(0.5), snn.Dense(3)))
    params, (_, x, y) = snn.init_params(KEY, net), tiny_problem(7)
    one, split = (
        snn.Objective(net, C=np.inf, bsize=b, devices=up_to(d), augment=snn.Augment(True, 1))
        for b, d in ((7, 1), (2, 3))
    )
    f, gradient = snn.value_and_grad(one, params, x, y, key=KEY)
    assert error(snn.value_and_grad(split, params, x, y, key=KEY), (f, gradient)) < 1e-12
    assert snn.value_and_grad(one, params, x, y, key=jax.random.key(1))[0] != f
    # In the last layer f is quadratic, so the product is a difference of gradients under one mask.
    v = (*jax.tree.map(jnp.zeros_like, params[:-1]), params[-1])
    moved = snn.value_and_grad(one, jax.tree.map(jnp.add, params, v), x, y, key=KEY)[1]
    for product in PRODUCTS:
        got = snn.gauss_newton(split, params, x, y, product=product, key=KEY)(v)
        assert error(got[-1], flat(moved[-1]) - flat(gradient[-1])) < 1e-11


def test_a_float32_sum_over_many_chunks_keeps_its_last_digits(float32):
    x = np.random.default_rng(0).uniform(1, 2, (60_000, 1)).astype(np.float32)
    objective = snn.Objective(lambda p, x: x * p, C=np.inf, bsize=1, devices=1)
    f, _ = snn.value_and_grad(objective, jnp.ones(()), x, np.zeros_like(x))
    assert abs(float(f) / np.mean(x.astype(float) ** 2) - 1) < 2e-7


def test_both_functions_work_inside_jit():
    params, x, y = tiny_problem(5)
    objective = snn.Objective(TINY)

    def both(params, x, y):
        return snn.value_and_grad(objective, params, x, y), snn.gauss_newton(objective, params, x, y)(params)

    assert error(jax.jit(both)(params, x, y), both(params, x, y)) < 1e-12
