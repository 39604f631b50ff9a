"""A task that the package does not have, as one class."""

import re
from pathlib import Path

import numpy as np
import pytest

import simplenn_jax as snn
from experiments.costs.kills import outcome
from simplenn_jax import training
from simplenn_jax.tasks.task import Metric, Task
from tests.cases import stripes, write_tiny_files

pytestmark = pytest.mark.usefixtures("float32")


class Counting(Task):
    name = "counting"
    metrics = (Metric("mean_error", lower_is_better=True),)

    @classmethod
    def for_data(cls, data):
        return cls(np.array(["count"]))

    def targets(self, data, part):
        return np.float32(data.labels)[:, None]

    def decoded(self, decisions):
        return decisions[:, 0].round().astype(int)

    def figures(self, decisions, targets):
        return {"mean_error": float(np.abs(decisions - targets).mean())}


def test_it_trains_logs_its_metric_predicts_and_resumes_to_the_bit(cli, tmp_path):
    data, _, net, *_ = write_tiny_files(tmp_path)
    status, out, err = cli(
        "train", data, "--net", net, "--task", "counting", "--val", 0.2, "--iter_max", 12, "--out", "a"
    )
    assert (status, "val_mean_error: " in err, "test mean error: 0." in out) == (0, True, True)
    assert "accuracy" not in out + Path("a/result.json").read_text() + Path("a/metrics.jsonl").read_text()
    x, y = stripes(seed=9)
    assert np.mean(snn.load_model("a").predict(x) == y) > 0.9
    snn.train(data, net, task="counting", val=0.2, steps=3, out="b")
    snn.train(out="b", resume=True, steps=12)
    assert outcome(Path("b")) == outcome(Path("a"))
    assert snn.reproduce("b").identical


def test_a_sweep_ranks_by_its_metric(tmp_path):
    data, _, net, *_ = write_tiny_files(tmp_path)
    fixed = {"data": data, "net": net, "task": "counting", "iter_max": 8, "val": 0.2}
    best, worst = snn.sweep({"parallel": 1, "train": fixed, "grid": {"C": [1e-5, 10]}}, tmp_path / "s")
    assert (best["C"], 2 * best["val_mean_error_mean"] < worst["val_mean_error_mean"]) == (10, True)
    snn.plot(tmp_path / "s", out=tmp_path / "a.svg")
    assert "mean error" in (tmp_path / "a.svg").read_text()


def test_training_knows_no_task():
    sources = [file.read_text() for file in Path(training.__file__).parent.glob("*.py")]
    assert len(sources) > 5
    assert [word for text in sources for word in re.findall(r"(?i)accura\w*|\bclass(?:es|if\w*)", text)] == []
