"""What needs real processes: signals, several hosts, and a clean import."""

import os
import random
import socket
import subprocess
import sys

import pytest

import simplenn_jax as snn
from experiments.costs.kills import survives
from tests.cases import error, spawn, write_tiny_files


def test_kills_at_random_moments_change_no_bit(tmp_path):
    arguments = [
        *write_tiny_files(tmp_path),
        "--solver",
        "adam",
        "--bsize",
        1,
        "--epoch_max",
        40,
        "--devices",
        1,
    ]
    landed, same = survives(arguments, tmp_path, 3, random.Random(0))
    assert landed >= 2
    assert same


def test_a_closed_pipe_does_not_end_the_run(tmp_path):
    with spawn(
        "train", *write_tiny_files(tmp_path), "--solver", "sgd", "--epoch_max", 3, "--out", tmp_path / "a"
    ) as run:
        run.stdout.close()
        run.stderr.close()
    assert (run.returncode, len((tmp_path / "a" / "metrics.jsonl").read_text().splitlines())) == (0, 3)


def two_hosts(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env["JAX_PLATFORMS"] = "cpu"  # Two processes of one job cannot share a GPU.
    job = ["--coordinator", address, "--processes", 2, "--devices", 2]
    return [spawn("train", *arguments, *job, "--process_id", number, env=env) for number in range(2)]


def test_two_processes_survive_a_loss_and_match_one_device(cli, tmp_path):
    arguments = [*write_tiny_files(tmp_path), "--float64", "--GNsize", 13, "--shift", 1, "--out"]
    leader, other = processes = two_hosts(*arguments, "two", "--iter_max", 10**6)
    try:
        assert any(line.startswith("2-iter") for line in leader.stderr)
        other.kill()
        leader.communicate(timeout=90)
        assert leader.returncode not in (0, 2)
        limit = len((tmp_path / "two" / "metrics.jsonl").read_text().splitlines()) + 3
        processes += two_hosts(*arguments, "two", "--iter_max", limit, "--resume")
        (first, log), (second, _) = (process.communicate(timeout=120) for process in processes[2:])
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert [process.returncode for process in processes[2:]] == [0, 0], log
    assert "resuming after" in log
    assert "test accuracy" in first
    assert "test accuracy" not in second
    assert cli("train", *arguments, "one", "--iter_max", limit, "--devices", 1)[0] == 0
    assert error(snn.load_model("two").params, snn.load_model("one").params) < 1e-8


@pytest.mark.parametrize(
    "script",
    [
        "import sys, simplenn_jax.cli.app as a; a.run(['train', '--help'])"
        "; assert not {'jax', 'numpy'} & set(sys.modules)",
        "import jax; old = dict(jax.config.values); from simplenn_jax import *"
        "; assert jax.config.values.items() >= old.items()",
        "import sys, simplenn_jax as s; s.load_dataset(); assert 'jax' not in sys.modules",
    ],
)
def test_importing_has_no_side_effects(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
