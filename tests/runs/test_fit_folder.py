"""The run folder of `fit`."""

import os
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import simplenn_jax as snn
from tests.cases import KEY, flat, linear, ridge, stripes
from tests.models import modules

pytestmark = pytest.mark.usefixtures("as_users_have_it")


def train(out, callback=None):
    with jax.enable_x64(False):
        (model, params, _), (x, y) = modules.wrapped("nnx"), stripes()
        objective, solver = snn.Objective(model, C=1, group=8, devices=1), snn.FastNewton(batch_size=16)
        return snn.fit(
            objective, solver, params, x / 255, y, key=KEY, steps=4, out=out, resume=True, callback=callback
        )


def kill_at_the_second_epoch(record):
    if record["iteration"] == 2:
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_run_with_statistics_and_dropout_resumes_to_the_bit(tmp_path):
    whole = train(tmp_path / "whole")
    code = "import sys, tests.conftest, jax; from tests.runs.test_fit_folder import *\n"
    code += "with jax.numpy_rank_promotion('allow'), jax.numpy_dtype_promotion('standard'):\n"
    code += "    train(sys.argv[1], kill_at_the_second_epoch)"
    env = os.environ | {"SIMPLENN_TEST_CACHE": os.environ["SIMPLENN_CACHE"]}
    assert (
        subprocess.run([sys.executable, "-c", code, tmp_path / "parts"], env=env).returncode
        == -signal.SIGKILL
    )
    seen = []
    resumed = train(tmp_path / "parts", lambda record: seen.append(record["iteration"]))
    assert (seen, flat(resumed.params).tobytes()) == ([3, 4], flat(whole.params).tobytes())


def test_another_problem_is_refused_by_name_and_the_folder_stays(tmp_path, cli):
    params, x, y = jax.tree.map(np.float32, ridge(20))
    solver = snn.Optax(optax.chain(optax.add_noise(1e-3, 0.5, 0), optax.adam(0.1)))

    def fit(model=linear, params=params, x=x, key=KEY, steps=2, out="run", solver=solver, **changes):
        objective = snn.Objective(
            model, **{"loss": lambda z, y: jnp.sum((z - y) ** 2), "devices": 1} | changes
        )
        return snn.fit(objective, solver, params, x, y, key=key, steps=steps, out=out, resume=True)

    fit()
    before = {file.name: file.read_bytes() for file in (tmp_path / "run").iterdir()}
    changes = {
        "the model is another: it gives other": {"model": lambda p, x: jnp.abs(x) @ p["w"]},
        "weight b was missing": {"params": params | {"b": np.ones(1, np.float32)}},
        "first weights": {"params": {"w": params["w"] + 1}},
        "training data": {"x": x + 1},
        "the key": {"key": jax.random.key(1)},
        "setting C": {"C": 3},
        "the loss is another": {"loss": lambda z, y: jnp.sum((z - y) ** 4)},
        "optax transformation": {
            "solver": snn.Optax(optax.chain(optax.add_noise(1e-3, 0.5, 0), optax.adam(0.2)))
        },
        "augmentation": {"augment": lambda key, x: 2 * x},
    }
    for message, change in changes.items():
        with pytest.raises(snn.InputError, match=message):
            fit(**change)
    assert {file.name: file.read_bytes() for file in (tmp_path / "run").iterdir()} == before

    longer = fit(lambda p, x: jnp.dot(x, p["w"]), steps=3)
    assert np.array_equal(longer.params["w"], fit(steps=3, out="other").params["w"])
    assert np.array_equal(
        safetensors.numpy.load_file("run/params.safetensors")["params.w"], longer.params["w"]
    )
    assert cli("plot", "run", "--out", "a.png")[0] == 0
    for command in (
        ["predict", "run", "sample"],
        ["reproduce", "run"],
        ["export", "run", "a.jax"],
        ["train", "--out", "run", "--resume"],
    ):
        status, _, message = cli(*command)
        assert (status, "the model is not in it" in message) == (2, True), message
