"""Calibration, suspect labels, and the page that shows them."""

import html.parser
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.special
import sklearn.metrics

import simplenn_jax as snn
from simplenn_jax.reports.held_out import roc_of
from simplenn_jax.tasks.calibration import fitted_calibration, reliability
from simplenn_jax.trained import suspects
from tests.cases import KEY, TINY, TINY_TOML, error, flat, stripes
from tests.data import formats

pytestmark = pytest.mark.usefixtures("float32")


def test_a_known_temperature_is_recovered():
    rng = np.random.default_rng(0)
    z = 2 * rng.normal(size=(20_000, 4))
    y = (z + rng.gumbel(size=z.shape)).argmax(1)
    assert fitted_calibration(z / 7, y)[:2] == pytest.approx((7, 1), rel=0.08)
    assert reliability(scipy.special.softmax(z, 1), y).error < 0.012
    assert reliability(
        np.array([[0.9, 0.1], [0.9, 0.1], [0.4, 0.6]]), np.array([0, 1, 1])
    ).error == pytest.approx(0.4)


def noisy_labels(count, seed):
    x, y = stripes(count, seed)
    rng = np.random.default_rng(seed)
    wrong = rng.random(count) < 0.2
    return x, np.where(wrong, (y + rng.integers(1, 3, count)) % 3, y), wrong


@pytest.mark.parametrize("val", [None, 0.4])
def test_calibration_changes_only_the_probabilities_and_travels(tmp_path, val):
    data, (x, y, _) = snn.Dataset(*noisy_labels(600, 0)[:2]), noisy_labels(3000, 1)
    options = {"C": 0.01, "steps": 8, "val": val, "devices": 1, "GNsize": 200}
    plain, model = (
        snn.train(data, TINY, **options),
        snn.train(data, TINY, calibrate=True, out=tmp_path / "run", **options),
    )
    assert (flat(plain.params) == flat(model.params)).all()
    before, after = plain.predict_proba(x), snn.load_model(tmp_path / "run").predict_proba(x)
    assert (before.argmax(1) == after.argmax(1)).all()
    assert reliability(after, y).error < 0.08 < 0.2 < reliability(before, y).error
    assert error(jax.export.deserialize(model.export().serialize()).call(np.float32(x[:9])), after[:9]) < 1e-4


def test_the_closed_form_is_a_fit_without_the_instance():
    x, y = np.random.default_rng(0).normal(size=(12, 5)), np.arange(12) % 3
    found = np.concatenate(list(suspects.left_out(x, y, 0.5)))
    rows, damping = np.c_[x, np.ones(12)], np.diag([suspects._DAMPING * 12 * x.var(0).mean() + 1] * 5 + [0])
    for i in range(12):
        others = np.delete(rows, i, 0)
        head = np.linalg.solve(others.T @ others + damping, others.T @ np.eye(3)[np.delete(y, i)])
        assert error(found[i], rows[i] @ head) < 1e-10


def test_a_model_that_does_not_know_its_C_needs_it():
    (x, y, wrong), model = noisy_labels(300, 0), snn.Model(TINY, snn.init_params(KEY, TINY), np.arange(3))
    with pytest.raises(snn.InputError, match="C="):
        model.suspects(snn.Dataset(x, y))
    assert np.mean((model.suspects(snn.Dataset(x, y), C=1) > 0) == wrong) > 0.97


def test_inspect(cli, tmp_path):
    (x, y, wrong), names = noisy_labels(150, 0), np.array(["<b>a", "$\\x$", '"><script>'])
    formats.pictures(tmp_path / "set", x, names[y])
    Path("net.toml").write_text(TINY_TOML)
    assert (
        cli(
            "train",
            "set",
            "--net",
            "net.toml",
            "--C",
            1,
            "--iter_max",
            5,
            "--GNsize",
            60,
            "--val",
            0.2,
            "--out",
            "run",
        )[0]
        == 0
    )
    Path("set").rename("moved")
    assert "has moved from" in cli("inspect", "run")[2]
    status, out, err = cli("inspect", "run", "--data", "moved", "--json")
    assert status == 0, err
    found = json.loads(out)
    assert (len(set(found["suspects"])), wrong[found["suspects"][:15]].all()) == (120, True)
    assert found["eigenvalues"] == sorted(found["eigenvalues"], reverse=True)
    assert (0 < found["calibration_error"] < 1, found["best_C"] > 0) == (True, True)

    tags, texts, parser = set(), [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update(
        [tag, dict(attributes).get("src", "data:")[:5]]
    )
    parser.handle_data = texts.append
    parser.feed(Path("run/inspect.html").read_text("utf-8"))
    first = found["suspects"][0]
    assert ("script" in tags, [tag for tag in tags if tag[-1] in ":/"], set(names) <= set(texts)) == (
        False,
        ["data:"],
        True,
    )
    assert any(text.startswith(f"{names[y[first]]}/{first}.png") for text in texts)
    next(Path("moved").rglob("7.png")).unlink()
    assert "data has changed" in cli("inspect", "run", "--data", "moved")[2]


def test_the_roc_curve_is_that_of_scikit_learn_with_ties():
    rng = np.random.default_rng(0)
    is_true = rng.random(200) < 0.3
    leads = (is_true + rng.normal(size=200)).round(1)
    roc = roc_of("a", leads, 1 / (1 + np.exp(-leads)), is_true)
    assert roc.area == pytest.approx(sklearn.metrics.roc_auc_score(is_true, leads))
    precision, recall, *_ = sklearn.metrics.precision_recall_fscore_support(is_true, leads >= 0)
    wanted = {"threshold": 0.5, "recall": recall[1], "specificity": recall[0], "precision": precision[1]}
    assert roc.thresholds[3] == pytest.approx(wanted)
