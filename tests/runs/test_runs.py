"""Run folders, resuming and reproducing, in this process."""

import errno
import json
import os
import signal

import numpy as np
import pytest

import simplenn_jax as snn
from experiments.costs.kills import outcome
from simplenn_jax.runs.request import Request
from simplenn_jax.runs.train import run_train
from simplenn_jax.store import files
from simplenn_jax.training.watchers import Watcher
from tests.cases import TINY, flat, stripes, up_to

pytestmark = pytest.mark.usefixtures("float32")
DATA = snn.Dataset(*stripes(), test=snn.Dataset(*stripes(30, seed=1)))
SOLVERS = [
    snn.NewtonCG(20),
    snn.FastNewton(batch_size=16),
    snn.SGD(0.02, 0.5, batch_size=16),
    snn.Adam(batch_size=16),
]
NEWTON = SOLVERS[0]


def train(solver=NEWTON, data=DATA, **options):
    return snn.train(data, TINY, solver, **{"C": 1, "steps": 5, "val": 0.2, "shift": 1} | options)


def test_a_run_folder_holds_the_contracts_files(tmp_path):
    model = train(out=tmp_path)
    names = {
        "config.json",
        "metrics.jsonl",
        "result.json",
        "model.safetensors",
        "checkpoint.safetensors",
        "curves.png",
    }
    assert {file.name for file in tmp_path.glob("[!.]*")} == names
    assert files.read_metrics(tmp_path) == model.history
    keys = {
        "iteration",
        "f",
        "seconds",
        "val_accuracy",
        "grad_norm",
        "alpha",
        "ratio",
        "lambda",
        "cg_steps",
        "actred",
        "prered",
    }
    assert keys <= set(model.history[0])
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["status"], result["test_accuracy"]) == (
        "iteration_limit",
        snn.load_model(tmp_path).accuracy(DATA.test),
    )
    assert result["val_accuracy"] == max(record["val_accuracy"] for record in model.history)
    assert result["val_accuracy"] == pytest.approx(model.accuracy(DATA.split(0.2)[1]))


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: solver.name)
def test_a_signal_inside_an_epoch_then_a_higher_limit_give_the_unbroken_run(tmp_path, solver):
    class Signal(Watcher):
        def seen(self, loop, now):
            if now.steps:
                os.kill(os.getpid(), signal.SIGTERM)

    train(solver, out=tmp_path / "whole")
    given = {"data": DATA, "net": TINY, "solver": solver, "val": 0.2, "C": 1, "steps": 3, "shift": 1}
    with pytest.raises(KeyboardInterrupt):
        run_train(given, Request(tmp_path / "broken", watchers=[Signal()]))
    result = files.read_if_there(tmp_path / "broken", files.RESULT)
    assert (result["status"], result["steps"]) == ("interrupted", 1)
    for steps in (3, 5, 5):
        train(solver, out=tmp_path / "broken", resume=True, steps=steps)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("good_writes", [5, 6, 7])
def test_a_full_disk_loses_nothing(tmp_path, monkeypatch, good_writes):
    train(out=tmp_path / "whole")
    writes = iter(range(good_writes))

    def fsync(descriptor):
        if next(writes, None) is None:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left.*broken"):
        patch.setattr(os, "fsync", fsync)
        train(out=tmp_path / "broken")
    assert snn.load_model(tmp_path / "broken").net == TINY
    assert not list(tmp_path.glob("broken/*.partial"))
    train(out=tmp_path / "broken", resume=True)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"C": 2}, "setting C was 1, and is now 2"),
        ({"chunk": 2}, "setting chunk"),
        ({"solver": snn.NewtonCG(20, xi=0.2)}, "xi was 0.1"),
        ({"data": DATA[:60]}, "training data was SHA-256"),
        ({"val": "none"}, "validation data was a share of 0.2"),
        ({"steps": 1}, "2 are already done"),
        ({"resume": False}, "never overwritten"),
    ],
)
def test_resuming_another_run_is_refused(tmp_path, change, message):
    train(out=tmp_path, steps=2)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(snn.InputError, match=message):
        train(**{"out": tmp_path, "resume": True} | change)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_choices_made_for_the_machine_are_reused(tmp_path):
    train(snn.NewtonCG(20, product="recomputed"), out=tmp_path, steps=1, chunk=3, devices=up_to(2))
    settings = train(out=tmp_path, resume=True).result["settings"]
    assert [settings[name] for name in ("product", "chunk", "devices")] == ["recomputed", 3, up_to(2)]


def test_a_run_resumes_when_its_plan_now_needs_low_memory(tmp_path):
    train(out=tmp_path, steps=1)
    with pytest.warns(snn.InputWarning, match="low_memory was False"):
        assert train(out=tmp_path, resume=True, steps=2, low_memory=True).result["iterations"] == 2


def test_a_folder_in_use_or_not_writable_is_refused(tmp_path):
    def second_run(record):
        with pytest.raises(snn.InputError, match="another run is using"):
            train(out=tmp_path, resume=True)
        return True

    assert train(out=tmp_path, callback=second_run).result["status"] == "stopped"
    with pytest.raises(snn.InputError, match="Not a directory"):
        train(out=tmp_path / "config.json" / "run")


def test_a_run_stopped_by_time_is_reproduced_to_its_step(tmp_path):
    model = train(SOLVERS[1], out=tmp_path, steps=10**6, time_max=0.05)
    assert model.result["status"] == "time_limit"
    assert snn.reproduce(tmp_path, DATA) == (True, None, [])


def test_reproduce_says_where_and_what_changed(tmp_path):
    train(out=tmp_path)
    with pytest.raises(snn.InputError, match="came from Python"):
        snn.reproduce(tmp_path)
    other = snn.reproduce(tmp_path, snn.Dataset(*stripes(seed=5), DATA.test))
    assert (other.identical, other.first_difference) == (False, 1)
    assert "training data" in other.changes[0]
    config = files.read_if_there(tmp_path, files.CONFIG)
    config["settings"]["drop"], config["versions"]["jax"] = 0.1, "0.1"
    (tmp_path / "config.json").write_text(json.dumps(config))
    edited = snn.reproduce(tmp_path, DATA)
    assert edited.first_difference > 1
    assert ["drop was" in edited.changes[0], "jax was 0.1" in edited.changes[1]] == [True, True]


def test_training_can_start_from_a_model(tmp_path):
    first = train()
    assert (flat(train(init=first, steps=0).params) == flat(first.params)).all()
    train(init=first, out=tmp_path)
    assert snn.reproduce(tmp_path, DATA).identical


@pytest.mark.parametrize("names", [[-1.0, 7.0, 100.0], ["cat", "=1+1", "dög"]])
def test_predictions_come_in_the_users_labels(names):
    x, y = stripes()
    model = train(data=snn.Dataset(x, np.array(names)[y]), val=None, shift=0, steps=12)
    assert np.mean(model.predict(x) == np.array(names)[y]) > 0.9
    assert model.predict(x[1, ..., 0]).tolist() == model.predict(x)[1:2].tolist()


def test_test_data_may_lack_classes_or_have_new_ones():
    x, y = stripes(seed=2)
    with pytest.warns(snn.InputWarning, match="count as wrong: 9"):
        model = train(test=snn.Dataset(x[y < 2][:20], 9 * y[y < 2][:20]))
    assert model.result["test_accuracy"] == np.mean(model.predict(x[y == 0][:10]) == 0) / 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DATA[DATA.labels == 1], "two classes or more"),
        (DATA[DATA.labels < 2], "3 outputs, but the data has 2 classes"),
        (snn.Dataset(np.zeros((3, 5, 6)), [0, 1, 2]), r"\(6, 6, 1\).*\(5, 6, 1\)"),
    ],
)
def test_data_that_does_not_fit_is_refused(tmp_path, data, message):
    with pytest.raises(snn.InputError, match=message):
        train(data=data, val=None, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_tensorboard_gets_each_record(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    train(out=tmp_path, tensorboard=True, steps=2)
    model, found = train(out=tmp_path, tensorboard=True, resume=True), {}
    (file,) = (tmp_path / "tensorboard").iterdir()
    content = file.read_bytes()
    while content:  # Each record is a length, a checksum, an event and a checksum.
        size = int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        found.update((event.step, v.simple_value) for v in event.summary.value if v.tag == "f")
    assert found == {record["iteration"]: record["f"] for record in model.history}
