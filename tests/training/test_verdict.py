"""A run that learnt nothing says so."""

import dataclasses
import warnings

import jax
import numpy as np
import pytest

import simplenn_jax as snn
from tests.cases import KEY, TINY, linear, ridge, stripes

pytestmark = pytest.mark.usefixtures("float32")
X, Y = stripes(90)
DATA = snn.Dataset(X, Y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"C": 1e-5}, "training data.*guessing.*raise --C.*simplenn auto"),
        ({"solver": snn.SGD(1e-9), "steps": 1, "init": "blank"}, "only 1 steps.*--time_max"),
        ({"test": snn.Dataset(X, (Y + 1) % 3)}, "test data.*same labels"),
        ({"val": snn.Dataset(X, (Y + 1) % 3), "steps": 1, "init": "trained"}, "validation data.*same labels"),
    ],
)
def test_a_model_at_chance_gets_a_warning_with_its_cause(options, message):
    with warnings.catch_warnings(action="error", category=snn.InputWarning):
        good = snn.train(DATA, TINY, C=1, steps=10)
    starts = {
        "trained": good,
        "blank": dataclasses.replace(good, params=jax.tree.map(np.zeros_like, good.params)),
    }
    options = {"C": 1, "steps": 10} | options | {"init": starts.get(options.get("init"))}
    with pytest.warns(snn.InputWarning, match=message) as caught:
        model = snn.train(DATA, TINY, **options)
    assert model.result["warnings"] == [str(warning.message) for warning in caught]


def test_a_rising_f_gets_a_warning_and_a_tenfold_one_is_divergence():
    params, x, y = ridge(100, 1)
    unstable = snn.SGD(1.1 / np.mean(x**2))
    objective = snn.Objective(linear, C=np.inf)
    with pytest.warns(snn.InputWarning, match="worse than it began.*--lr"):
        assert snn.fit(objective, unstable, params, x, y, key=KEY, steps=2).status == "iteration_limit"
    fit = snn.fit(objective, unstable, params, x, y, key=KEY, steps=30)
    assert (fit.status, np.isfinite(fit.f)) == ("diverged", True)
