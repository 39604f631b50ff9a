"""Run folders that each format version stored. The fixtures are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import simplenn_jax as snn
from simplenn_jax.store import files
from tests.cases import error, flat, stripes
from tests.data import formats

pytestmark = pytest.mark.filterwarnings("ignore:the bits may differ")
SOLVERS = ["newton", "fast-newton", "sgd", "adam"]
STORED = [(1, name) for name in SOLVERS] + [(v, name) for v in (2, 3) for name in (*SOLVERS, "auto")]
REVISED = {(1, "fast-newton"), *((version, name) for version in (1, 2) for name in ("sgd", "adam"))}


def folder_of(version):
    return Path(__file__).with_name(f"version_{version}")


def copied(version, name):
    """Into run/, with its data beside it. Gives what was recorded about it."""
    shutil.copytree(folder_of(version) / name, "run")
    x, y = stripes()
    np.savez("data.npz", x=x, y=y)
    return json.loads((folder_of(version) / "expected.json").read_text())[name]


@pytest.mark.parametrize(("version", "name"), STORED)
def test_it_opens_predicts_the_same_and_resumes(cli, version, name):
    expected = copied(version, name)
    assert error(snn.load_model("run").scores(stripes()[0][:2]), np.array(expected["scores"])) < 1e-5
    earlier = files.read_metrics("run")
    limit = "--iter_max" if name == "newton" else "--epoch_max"
    assert cli("train", "data.npz", "--out", "run", "--resume", limit, 3)[0] == 0
    *kept, newest = files.read_metrics("run")
    assert kept == earlier
    if (version, name) in REVISED:  # It goes on from the same weights, with other bits.
        assert (newest["steps"], newest["f"] < earlier[-1]["f"]) == (12, True)
        status, out, _ = cli("reproduce", "run")
        assert (status, "has been revised since" in out) == (1, True)
    else:
        assert error(flat(snn.load_model("run").params), np.array(expected["params_after_3"])) < 1e-3
    assert cli("plot", "run")[0] == 0


@pytest.mark.parametrize(("name", "memory"), [("fast-newton", "velocity"), ("sgd", "trace"), ("adam", "mu")])
def test_a_checkpoint_of_version_2_keeps_its_momentum(cli, name, memory):
    copied(2, name)
    before = safetensors.numpy.load_file("run/checkpoint.safetensors")
    assert cli("train", "data.npz", "--out", "run", "--resume")[0] == 0  # It has no step left to take.
    after = safetensors.numpy.load_file("run/checkpoint.safetensors")
    momenta = [key for key in before if f".{memory}." in key]
    assert any(before[key].any() for key in momenta)
    assert all(np.array_equal(before[key], after[key]) for key in momenta)
    assert files.read_if_there("run", files.CONFIG)["format_version"] == 3


def test_an_exported_mat_of_version_1_opens():
    exported, run = (snn.load_model(folder_of(1) / name) for name in ("newton.mat", "newton"))
    assert error(exported.scores(stripes()[0][:2]), run.scores(stripes()[0][:2])) < 1e-6


def with_source(source):
    config = json.loads(Path("run/config.json").read_text())
    config["data"]["data"]["source"] = source | {"path": str(Path(source["path"]).absolute())}
    Path("run/config.json").write_text(json.dumps(config))


@pytest.mark.filterwarnings("ignore::simplenn_jax.InputWarning")
@pytest.mark.parametrize("name", ["parts.npz", "set"])
def test_a_run_of_version_1_keeps_its_parts_and_its_reading(cli, name):
    """Version 1 passed over a validation part, and over --pixel_order for images that were not flat rows."""
    expected, (x, y) = copied(1, "newton"), stripes()
    np.savez("parts.npz", x_train=x, y_train=y, x_val=x[:9], y_val=y[:9])
    formats.pictures(Path("set", "train"), x, y)
    formats.pictures(Path("set", "valid"), x[:9], y[:9])
    with_source({"path": name, "dim": [6, 6, 1], "pixel_order": "column"})
    status, _, err = cli("train", "--out", "run", "--resume", "--iter_max", 3)
    assert status == 0, err
    assert error(flat(snn.load_model("run").params), np.array(expected["params_after_3"])) < 1e-3


def test_files_that_now_read_differently_leave_the_model_and_offer_init(cli):
    copied(2, "newton")
    x, y = stripes()
    formats.pictures(Path("set"), x, np.array(["a", "b", "c"])[y])
    with_source({"path": "set", "dim": [6, 6, 1], "like": ["files", [6, 6, 1], 255, 2]})
    status, _, err = cli("train", "--out", "run", "--resume")
    assert (status, "may read differently now" in err, "--init run" in err) == (2, True, True)
    assert cli("train", "set", "--init", "run", "--iter_max", 1)[0] == 0
