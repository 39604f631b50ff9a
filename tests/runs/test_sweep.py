import csv
import json

import numpy as np
import pytest

import simplenn_jax as snn
from simplenn_jax.base import compiling
from simplenn_jax.config.config import configured
from simplenn_jax.runs.sweeps.figure import summary_figure
from simplenn_jax.runs.sweeps.studies import TrainStudy, side_by_side
from simplenn_jax.tasks.task import metric_named
from tests.cases import write_tiny_files

SWEEP = """
seeds = 2
parallel = {parallel}
[train]
data = "data.npz"
net = "net.toml"
solver = "sgd"
epoch-max = 20
C = inf
val = 0.3
[grid]
lr = [1e-5, 0.1, 1e9]
"""


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("parallel", [1, 3])
def test_a_sweep_ranks_survives_failures_and_goes_on(cli, tmp_path, parallel):
    write_tiny_files(tmp_path)
    (tmp_path / "sweep.toml").write_text(SWEEP.format(parallel=parallel))
    status, out, _ = cli("sweep", "sweep.toml", "--out", "s")
    summary, trials = table("s/summary.csv"), table("s/trials.csv")
    assert (status, [(float(row["lr"]), row["failed"]) for row in summary]) == (
        0,
        [(0.1, "0"), (1e-5, "0"), (1e9, "2")],
    )
    accuracies = [float(trial["val_accuracy"]) for trial in trials[:2]]
    assert float(summary[1]["val_accuracy_mean"]) == pytest.approx(np.mean(accuracies))
    assert float(summary[1]["val_accuracy_std"]) == pytest.approx(np.std(accuracies, ddof=1))
    assert "+-" in out
    assert (tmp_path / "s" / "summary.png").stat().st_size > 1000
    assert snn.reproduce("s/trial-0003").identical
    assert (
        cli("plot", "s", "--out", "s.svg")[0]
        == cli("plot", "s/trial-0000", "s/trial-0002", "--out", "t.svg")[0]
        == 0
    )
    assert [(tmp_path / "s.svg").read_text().count(f"lr {rate} ") for rate in (1e-5, 0.1)] == [1, 1]
    assert "trial-0002: lr 0.1" in (tmp_path / "t.svg").read_text()

    untouched, killed = (tmp_path / "s" / f"trial-000{n}" / "result.json" for n in (0, 2))
    stamp, digest = untouched.stat().st_mtime_ns, json.loads(killed.read_text())["params_sha256"]
    killed.unlink()
    assert cli("sweep", "sweep.toml", "--out", "s")[0] == 0
    assert (untouched.stat().st_mtime_ns, json.loads(killed.read_text())["params_sha256"]) == (stamp, digest)


def test_trials_of_one_shape_compile_once_and_a_bad_one_stops_no_other(float32, tmp_path):
    data, _, net, *_ = write_tiny_files(tmp_path)
    spec = {"parallel": 1, "train": {"data": data, "iter_max": 2}, "grid": {"net": [net]}}
    snn.sweep(spec, tmp_path / "first")
    before = compiling._compile.cache_info().misses
    rows = snn.sweep(
        spec | {"seeds": [3, 4], "grid": {"net": ["VGG11", net], "C": [0.1, "inf"]}}, tmp_path / "second"
    )
    assert compiling._compile.cache_info().misses == before
    assert [row["failed"] for row in rows] == [0, 0, 2, 2]
    assert "shrinks to nothing" in table(tmp_path / "second" / "trials.csv")[0]["error"]
    with pytest.raises(snn.InputError, match="other trials"):
        snn.sweep(spec, tmp_path / "second")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"grid": {"GNsise": [1]}}, "did you mean 'GNsize'"),
        ({"grid": {"C": [1, -1]}}, "C must be"),
        ({"grid": {"C": 1}}, "must be a list"),
        ({"train": {"C": 1}, "grid": {"C": [1]}}, "two places"),
        ({"random": {"C": {"log": [0, 1]}}, "samples": 2}, "bound of C"),
        ({}, "it is empty"),
        ({"train": {"val": ""}, "seeds": 2}, "val is empty"),
        ({"gird": {}}, "did you mean 'grid'"),
        ({"seeds": 1000, "grid": {"xi": [0.1] * 1000}}, "above the limit"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_trial(tmp_path, spec, message):
    with pytest.raises(snn.InputError, match=message):
        snn.sweep(spec, tmp_path / "s")
    assert not (tmp_path / "s").exists()


def test_random_search_is_seeded_and_keeps_to_its_ranges(tmp_path):
    spaces = {"C": {"log": [1e-4, 1]}, "GNsize": {"uniform": [10, 20]}, "loss": ["mse", "cross-entropy"]}
    few, many = (TrainStudy({"samples": count, "random": spaces}, tmp_path) for count in (9, 400))
    trials = many.trials
    assert (trials[:9], many.varied) == (few.trials, list(spaces))
    assert np.mean([trial["C"] < 0.01 for trial in trials]) == pytest.approx(0.5, abs=0.08)
    assert {trial["GNsize"] for trial in trials} == set(range(10, 21))


def test_trials_share_the_devices_only_if_one_cannot_fill_them():
    config = configured({"solver": "adam"})
    assert [side_by_side(config, 3000, devices, 5) for devices in (2, 8, 32, 256)] == [1, 1, 4, 5]


def test_the_summary_draws_numbers_on_a_numeric_axis():
    rows = [
        {"C": C, "loss": loss, "val_accuracy_mean": accuracy, "val_accuracy_std": None}
        for C, loss, accuracy in [
            (1, "mse", 0.9),
            (100, "mse", 0.8),
            (np.inf, "mse", 0.75),
            (0.01, "mse", 0.7),
        ]
    ]
    _, by_C = summary_figure(
        [*rows, rows[0] | {"loss": "other"}], ["C", "loss"], metric_named("val_accuracy")
    ).axes
    assert (by_C.get_xscale(), by_C.get_xlabel()) == ("log", "C")
    np.testing.assert_allclose(by_C.lines[0].get_xydata(), [[0.01, 70], [1, 90], [100, 80]])
    assert [text.get_text() for text in by_C.get_legend().get_texts()] == ["loss mse", "loss other"]


def test_no_trial_repeats_for_an_ignored_option_and_all_share_one_split(float32, tmp_path):
    data, _, net, *_ = write_tiny_files(tmp_path)
    shared = {"data": data, "net": net, "step_max": 1, "val": 0.3}
    spec = {
        "seeds": 2,
        "parallel": 1,
        "train": shared,
        "cases": [{"solver": "newton", "GNsize": 9}, {"solver": "sgd"}],
        "grid": {"lr": [0.1, 0.2]},
    }
    rows = snn.sweep(spec, tmp_path / "s")
    assert {(row["solver"], row["GNsize"], row["lr"], row["seeds"]) for row in rows} == {
        ("newton", 9, None, 2),
        ("sgd", None, 0.1, 2),
        ("sgd", None, 0.2, 2),
    }
    folders = [tmp_path / "s" / trial["folder"] for trial in table(tmp_path / "s/trials.csv")]
    assert len({snn.load_model(folder).seen.tobytes() for folder in folders}) == 1
    stamp = (folders[-1] / "result.json").stat().st_mtime_ns
    assert [row["seeds"] for row in snn.sweep(spec | {"seeds": 3}, tmp_path / "s")] == [3, 3, 3]
    assert (folders[-1] / "result.json").stat().st_mtime_ns == stamp


def test_a_sweep_of_an_earlier_release_goes_on_with_its_own_trials(float32, tmp_path):
    data, _, net, *_ = write_tiny_files(tmp_path)
    shared = {"data": data, "net": net, "step_max": 1, "val": "0.3"}
    earlier = [shared | {"lr": lr, "seed": 1} for lr in (0.1, 0.2)]
    (tmp_path / "s").mkdir()
    (tmp_path / "s/sweep.json").write_text(
        json.dumps({"format_version": 2, "parallel": 1, "trials": earlier})
    )
    rows = snn.sweep({"seeds": [1], "train": shared, "grid": {"lr": [0.1, 0.2]}}, tmp_path / "s")
    assert [row["seeds"] for row in rows] == [1]
    assert json.loads((tmp_path / "s/trial-0000/config.json").read_text())["settings"]["split_seed"] is None
