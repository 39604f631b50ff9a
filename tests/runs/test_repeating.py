"""The real command repeats and resumes its runs, whatever its threads."""

import json
import os
import shlex
import signal
from pathlib import Path

import pytest

import simplenn_jax as snn
from tests.cases import spawn
from tests.data import formats

QUICK = ["--net", "Swift0", "--no_flip", "--no_calibrate"]


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    """In a folder whose name needs quotes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENBLAS_NUM_THREADS")
    sample = snn.load_dataset()[:600]
    formats.pictures(Path("my photos"), sample.images[:, ::2, ::2], sample.labels)


def finished(*words, **options):
    out, err = (process := spawn(*words, **options)).communicate()
    assert process.returncode == 0, out + err
    return out, err


def on_one_core():
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


@pytest.mark.parametrize(("limits", "status"), [([], None), (["--horizon", 10**6], "time_limit")])
def test_auto_is_repeated_by_reproduce_and_by_the_command_that_it_prints(limits, status):
    out, err = finished("auto", "my photos", *QUICK, "--time_max", 1.5, *limits, "--out", "a", "--json")
    result = json.loads(out)
    assert result["steps"] > 0
    assert status in (None, result["status"])
    *_, last = err.splitlines()
    command = shlex.split(last.removeprefix("the same run: simplenn "))
    assert json.loads(finished(*command, "--json")[0])["params_sha256"] == result["params_sha256"]
    assert finished("reproduce", "a", preexec_fn=on_one_core)[0] == "the weights are identical\n"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_auto_that_is_killed_as_it_begins_goes_on_with_its_own_data(number):
    with spawn("auto", "my photos", *QUICK, "--time_max", 1.5, "--out", "my run") as process:
        assert any(line.startswith("compiled") for line in process.stderr)
        process.send_signal(number)
        hint = process.stderr.read()
    assert process.returncode in (130, -signal.SIGKILL)
    assert number == signal.SIGKILL or "simplenn train --out 'my run' --resume" in hint
    _, err = finished("train", "--out", "my run", "--resume")
    config = json.loads(Path("my run/config.json").read_text())
    assert config["data"]["data"]["source"]["path"] == str(Path("my photos").absolute())
    assert ("--horizon" in err, config["times_horizon"]) == (True, False)


def test_a_resume_needs_a_record_or_data(cli):
    status, _, err = cli("train", "--out", "empty", "--resume")
    assert (status, "no run to resume" in err, Path("empty").exists()) == (2, True, False)
    flags = ["--net", "Swift0", "--solver", "sgd", "--lr", 0.02, "--val", 0.1, "--epoch_max", 0]
    assert cli("train", "my photos", *flags, "--out", "a", "--resume")[0] == 0
    for door in (snn.train, snn.auto):
        settings = door(out="a", resume=True).result["settings"]
        assert (settings["solver"], settings["lr"], settings["epoch_max"]) == ("sgd", 0.02, 0)
