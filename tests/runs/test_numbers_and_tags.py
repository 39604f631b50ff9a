"""Regression and several tags per image, through every command."""

import csv
import json
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
import sklearn.metrics

import simplenn_jax as snn
from simplenn_jax.objective.losses import LOSSES
from simplenn_jax.recipes.symmetry import shifting_suits
from tests.cases import TINY_TOML, error
from tests.data import formats
from tests.vits import write_transformer

pytestmark = pytest.mark.usefixtures("float32")
ROWS = np.arange(150)


def bands(count=150):
    """Images whose upper and lower halves have a brightness each."""
    rng = np.random.default_rng(0)
    levels = np.where(rng.random((count, 2)) < 0.5, 0, 140) + rng.uniform(0, 80, (count, 2))
    return np.uint8(levels.repeat(3, 1)[:, :, None, None] + rng.integers(0, 20, (count, 6, 6, 1))), levels


@pytest.fixture(params=["regression", "multilabel"])
def case(request, cli):
    """The folder set, with a table. It gives the flags, the metric, and the true test labels."""
    x, levels = bands()
    formats.pictures(Path("set"), x, np.array(["all"] * len(x)))
    Path("net.toml").write_text(TINY_TOML)
    parts = np.where(ROWS < 120, "train", "test")
    if request.param == "regression":  # Far from zero, and very small.
        labels, header = levels * [1, 1e-9] + [1e9, 0], ["top", "bottom"]
        cells, flags, metric = labels.tolist(), ["--label_column", "top", "--label_column", "bottom"], "r2"
    else:
        labels, header, flags, metric = levels > 110, ["tags"], [], "mean_f1"
        cells = [[";".join(np.array(["<up>", "=down"])[row])] for row in labels]
    with open("set/labels.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [["file", "split", *header], *([f"{i}.png", parts[i], *cells[i]] for i in ROWS)]
        )
    return flags, metric, labels[120:]


def check_a_run(cli, metric, truth):
    result, model = json.loads(Path("run/result.json").read_bytes()), snn.load_model("run")
    predicted = model.predict(files := [f"set/all/{i}.png" for i in ROWS[120:]])
    if metric == "r2":
        wanted = sklearn.metrics.r2_score(truth, predicted)
    else:
        wanted = sklearn.metrics.f1_score(truth, predicted, average="macro")
    assert result[f"test_{metric}"] == pytest.approx(wanted, abs=1e-3)
    assert (wanted > 0.9, result["estimate"]["metric"], result["estimate"]["value"] > 0.85) == (
        True,
        metric,
        True,
    )
    assert json.loads(cli("predict", "run", "set", "--json")[1])[metric] == pytest.approx(wanted, abs=1e-4)
    for _ in range(2):  # The second time, each replaces its own file.
        assert cli("predict", "run", "set", "--out", "a.csv")[0] == cli("export", "run", "a.onnx")[0] == 0
    outputs = predicted if metric == "r2" else model.predict_proba(files)
    written = np.array(
        [row[-2:] for row in list(csv.reader(Path("a.csv").read_text().splitlines()))[1:]], float
    )
    (exported,) = onnxruntime.InferenceSession("a.onnx").run(
        ["values" if metric == "r2" else "probabilities"], {"images": model.as_trained(files)}
    )
    assert (np.abs([written - outputs, exported - outputs]) / outputs.std(0)).max() < 1e-3
    return model


def test_from_nothing(cli, case):
    flags, metric, truth = case
    facts = json.loads(cli("data", "set", *flags, "--json")[1])
    assert (facts["task"], len(facts["outputs"])) == ("regression" if flags else "multilabel", 2)
    status, _, err = cli(
        "auto", "set", *flags, "--net", "net.toml", "--horizon", 120, "--out", "run", "--devices", 1
    )
    assert status == 0, err
    model = check_a_run(cli, metric, truth)
    assert snn.reproduce("run").identical
    assert cli("inspect", "run")[0] == 0
    assert ("<up>" in (page := Path("run/inspect.html").read_text()), "&lt;up&gt;" in page) == (
        False,
        not flags,
    )
    x = model.as_trained("set")
    wanted = model.predict(x) if flags else model.predict_proba(x)
    assert error(model.export().call(np.float32(x)), wanted) < 1e-5
    for refused in (
        ["export", "run", "a.mat"],
        ["predict", "run", "set", "--top_k", 2],
        ["train", "set", *flags, "--balance"],
    ):
        assert cli(*refused)[0] == 2


def test_from_a_pretrained_network(cli, case, tmp_path):
    flags, metric, truth = case
    write_transformer(tmp_path / "net")
    status, _, err = cli("auto", "set", *flags, "--pretrained", "net", "--freeze", "all", "--out", "run")
    assert status == 0, err
    check_a_run(cli, metric, truth)


def test_a_sweep_ranks_by_the_tasks_metric(case):
    flags, metric, _ = case
    fixed = {"data": "set", "net": "net.toml", "iter_max": 6} | (
        {"label_column": flags[1::2]} if flags else {}
    )
    best, worst = snn.sweep({"parallel": 1, "train": fixed, "grid": {"C": [1e-6, 10]}}, "sweep")
    assert (best["C"], best[f"val_{metric}_mean"] > worst[f"val_{metric}_mean"] + 0.1) == (10, True)


def test_the_logistic_loss():
    z, y, loss = np.float32([-3, 0.5, 2]), np.float32([1, -1, 1]), LOSSES["logistic"]
    assert loss.value(z, y) == pytest.approx(np.log1p(np.exp(-y * z)).sum(), 1e-5)
    root = np.stack([loss.hessian_root(z, y, unit) for unit in np.eye(3, dtype=np.float32)], 1)
    assert error(root @ root.T, jax.hessian(loss.value)(z, y)) < 1e-5
    with pytest.raises(snn.InputError, match="1.0 or -1.0"):
        snn.value_and_grad(snn.Objective(lambda w, x: x * w[None], "logistic"), z, z[None], y[None].clip(0))


def test_images_are_shifted_only_where_their_numbers_stay():
    rng = np.random.default_rng(0)
    place, size = rng.uniform(8, 24, 500), rng.uniform(2, 7, 500)
    rows, columns = np.indices((32, 32))
    discs = np.uint8(255 * (np.hypot(rows - 16, columns - place[:, None, None]) < size[:, None, None]))[
        ..., None
    ]
    verdicts = [
        shifting_suits(discs, ((y - y.mean()) / y.std())[:, None], 2) for y in (size, place, rng.random(500))
    ]
    assert verdicts == [True, False, False]
