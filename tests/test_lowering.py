"""Every compiled part lowers for accelerators. That needs no such device, and runs nothing."""

import collections
import re

import jax
import numpy as np
import optax
import pytest

import simplenn_jax as snn
from simplenn_jax.base.backend import Backend, tracing_for
from simplenn_jax.config.solvers import PRODUCTS
from simplenn_jax.curvature import laplace, structures
from simplenn_jax.curvature.jacobian import Coordinates
from simplenn_jax.models.network.freezing import frozen
from simplenn_jax.objective.api import placed
from simplenn_jax.objective.statistics import with_statistics
from tests.cases import KEY, TINY, stripes
from tests.models.modules import wrapped
from tests.networks import EVERY_LAYER

SWIFT = snn.preset("Swift0", (6, 6, 1), 3)
AS_AUTO = {"loss": "cross-entropy", "smoothing": 0.1, "group": 8, "augment": snn.Augment(True, 1, True, True)}
PLANNED = snn.FastNewton(batch_size=16, horizon=100)


@pytest.fixture(autouse=True)
def for_accelerators(float32, as_users_have_it):
    with tracing_for(Backend("gpu")):
        yield


def problem(model, params=None, **options):
    x, y = np.zeros((64, *getattr(model, "input_shape", (6, 6, 1))), np.float32), stripes(64)[1]
    return placed(snn.Objective(model, **options), params or snn.init_params(KEY, model), x, y)


def operations(function, *arguments, platforms=("cuda", "tpu")):
    program = jax.export.export(jax.jit(function), platforms=platforms)(*arguments).mlir_module()
    assert "callback" not in program
    return collections.Counter(re.findall(r"stablehlo\.(\w+)", program))


def step_operations(solver, objective, params, data, **options):
    state = jax.eval_shape(solver.init, objective, params, data, KEY)
    return operations(solver.step, objective, state, data, KEY, **options)


@pytest.mark.parametrize(
    "solver",
    [
        *(snn.NewtonCG(product=product) for product in PRODUCTS),
        snn.NewtonCG(preconditioner="kronecker"),
        snn.FastNewton(),
        *(snn.LevenbergMarquardt(space) for space in ("weights", "residuals", "sketch")),
        snn.Optax(optax.adamw(1e-3)),
    ],
)
def test_each_solver(solver):
    assert step_operations(solver, *problem(TINY))["convolution"]


def fine_tuning():
    params = snn.init_params(KEY, TINY)
    return problem(frozen(TINY, 1), params, anchor=params, class_weights=np.ones(3, np.float32))


@pytest.mark.parametrize(
    "case",
    [
        lambda: problem(EVERY_LAYER),
        lambda: problem(SWIFT, bfloat16=True, **AS_AUTO),
        fine_tuning,
        *(
            lambda library=library: problem(*wrapped(library)[:2], group=8)
            for library in ("linen", "nnx", "equinox batch")
        ),
    ],
    ids=["every layer", "auto", "fine-tuning", "linen", "nnx", "equinox"],
)
def test_each_kind_of_model(case):
    assert step_operations(PLANNED, *case())["convolution"]


def test_statistics_and_the_laplace_approximation():
    assert operations(with_statistics, *problem(SWIFT, **AS_AUTO), KEY)["convolution"]
    objective, params, data = problem(TINY)
    assert operations(structures._DECOMPOSED[True], objective, params, data, KEY)["convolution"]
    axes, x = Coordinates.of(objective, params, data), np.zeros((2, 6, 6, 1), np.float32)
    factors = jax.eval_shape(structures._DECOMPOSED[True], objective, params, data, KEY)
    gaussian = laplace._Gaussian(objective, params, axes, structures.Kronecker(factors, axes), 1.0, 1.0)
    assert operations(laplace._Gaussian.moments, gaussian, x, np.zeros(2, np.int32), 0.0)["convolution"]


def test_the_step_of_auto_seldom_waits_for_the_host():
    """On a GPU, each trip through a loop and each branch does. XLA removes a loop of one trip."""
    objective, params, data = problem(SWIFT, bfloat16=True, **AS_AUTO)
    found = step_operations(PLANNED, objective, params, data, platforms=["cuda"])
    assert (found["while"], found["case"] + found["if"]) == (3, 1)
    state = jax.eval_shape(PLANNED.init, objective, params, data, KEY)
    program = str(jax.make_jaxpr(PLANNED.step)(objective, state, data, KEY))
    lengths, unrolls = (sorted(re.findall(rf"\b{name}=(\d+)", program)) for name in ("length", "unroll"))
    assert "while[" not in program and lengths == unrolls and lengths.count("1") == 3
