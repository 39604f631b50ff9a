"""Agreement with simpleNN's own results."""

import jax
import numpy as np
import optax
import pytest

import simplenn_jax as snn
from tests.cases import KEY, error, reference, up_to

pytestmark = pytest.mark.parametrize("name", ["plain", "ragged"])
COLUMNS = ("iteration", "f", "grad_norm", "alpha", "ratio", "lambda", "cg_steps", "actred", "prered")


def test_evaluations(name):
    case, net, unflatten, y = reference(name)
    params, x, first = unflatten(case["params"]), case["images"], net.layers[0]
    assert error(snn.padding_and_phiZ(x[:2], first.size, first.stride, first.padding), case["phiZ"]) < 1e-10
    z, push = jax.linearize(lambda p: snn.feedforward(net, p, x), params)
    assert error(z, case["outputs"]) < 1e-10
    assert error(push(unflatten(case["v"])), case["Jv"]) < 1e-10
    assert error(jax.linear_transpose(push, params)(case["u"]), case["JTu"]) < 1e-10
    f, gradient = snn.value_and_grad(snn.Objective(net, C=float(case["C"]), bsize=4), params, x, y)
    assert error(f, case["f"]) < 1e-10
    assert error(gradient, case["gradient"]) < 1e-10


@pytest.mark.parametrize("jacobian", [False, True])
def test_product_and_cg(name, jacobian):
    case, net, unflatten, y = reference(name)
    objective = snn.Objective(net, C=float(case["C"]), bsize=4)
    matvec = snn.gauss_newton(objective, unflatten(case["params"]), case["images"], y, jacobian)
    assert error(matvec(unflatten(case["v"])), case["JTBJv"] / len(y)) < 1e-10
    shift = float(1 + 1 / (case["C"] * len(y)))
    step, info = snn.cg(lambda v: optax.tree.add_scale(matvec(v), shift, v), unflatten(-case["gradient"]))
    assert int(info.steps) == case["cg_iterations"]
    assert error(step, case["cg_step"]) < 1e-8


@pytest.mark.parametrize("product", ["stored", "linearised"])
@pytest.mark.parametrize("run", ["full", "sub"])
def test_trajectory(name, run, product):
    case, net, unflatten, y = reference(name)
    size, damping = (len(y), 1) if run == "full" else (int(case["sub_GNsize"]), float(case["sub_lambda"]))
    solver = snn.NewtonCG(size, damping=damping, shuffle=False, product=product)
    objective = snn.Objective(net, C=float(case["C"]), bsize=4, devices=up_to(2))
    fit = snn.fit(objective, solver, unflatten(case["params"]), case["images"], y, key=KEY, steps=6)
    log = np.array([[record[column] for column in COLUMNS] for record in fit.history])
    assert log[:, 6].tolist() == case[f"{run}_log"][:, 6].tolist()
    for got, wanted in zip(log.T, case[f"{run}_log"].T, strict=True):
        assert error(got, wanted) < 1e-8
    assert error(fit.params, case[f"{run}_params"]) < 1e-8
