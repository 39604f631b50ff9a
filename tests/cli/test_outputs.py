"""A command replaces only files of the kind that it writes, and never an input or a run's own."""

import csv
import io
import json
import os
import stat
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import simplenn_jax as snn
from simplenn_jax.cli import app
from tests.cases import TINY, stripes, write_tiny_files
from tests.data import formats

TRAIN = ["train", "data.npz", "--net", "net.toml", "--iter_max", 1, "--model"]
COMMANDS = {
    "p.csv": ["predict", "run", "data.npz", "--out"],
    "m.safetensors": TRAIN,
    "m.mat": TRAIN,
    **dict.fromkeys(["e.jax", "e.mat", "e.safetensors"], ["export", "run"]),
    **dict.fromkeys(["s.png", "s.jpg"], ["data", "data.npz", "--out"]),
    **dict.fromkeys(["f.png", "f.svg", "f.pdf"], ["plot", "run", "--out"]),
}


@pytest.fixture(autouse=True)
def run(cli, tmp_path):
    write_tiny_files(tmp_path)
    return snn.train(snn.load_dataset("data.npz"), TINY, steps=5, out="run")


def everything():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def assert_refused(cli, words, cause):
    before = everything()
    status, _, err = cli(*words)
    assert (status, cause in err, "compiled" in err, everything() == before) == (2, True, False, True), err


@pytest.mark.parametrize("name", COMMANDS)
def test_another_file_is_kept_and_one_of_its_own_kind_is_replaced(cli, name):
    Path(name).write_text("file,label\nmy,work\n")
    assert_refused(cli, [*COMMANDS[name], name], "--overwrite")
    assert cli(*COMMANDS[name], name, "--overwrite")[0] == 0
    assert cli(*COMMANDS[name], name)[0] == 0


def test_a_file_of_ours_of_another_kind_is_kept(cli):
    assert cli("plot", "run", "--out", "a.png")[0] == 0
    assert_refused(cli, ["data", "data.npz", "--out", "a.png"], "not a sheet")


def test_an_input_is_never_replaced(cli):
    x, y = stripes(12, seed=4)
    Path("set").mkdir()
    for i, image in enumerate(x):
        Image.fromarray(image[..., 0]).save(f"set/{i}.png")
    Path("set/labels.csv").write_text("".join(f"{i}.png,{label}\n" for i, label in enumerate(y)))
    Path("link").symlink_to("data.npz")
    np.save("x_train.npy", x)
    np.save("y_train.npy", y)
    snn.load_model("run").save("m.safetensors")
    for words in (
        [*TRAIN, "data.npz"],
        [*TRAIN, "link"],
        [*TRAIN, "net.toml"],
        ["train", "x_train.npy", "--net", "net.toml", "--model", "y_train.npy"],
        ["train", "data.npz", "--init", "m.safetensors", "--model", "m.safetensors"],
        ["predict", "run", "set", "--out", "set/labels.csv"],
        ["predict", "run", "set/labels.csv", "--out", "set/3.png"],
        ["data", "set", "--out", "set/3.png"],
        ["export", "m.safetensors", "m.safetensors"],
    ):
        assert_refused(cli, [*words, "--overwrite"], "is an input")


def test_a_file_of_a_run_folder_is_never_replaced(cli):
    for words in (
        [*TRAIN, "run/model.safetensors"],
        [*TRAIN, "new/checkpoint.safetensors", "--out", "new"],
        ["predict", "run/model.safetensors", "data.npz", "--out", "run/result.json"],
        ["plot", "run", "--out", "run/curves.png"],
    ):
        assert_refused(cli, [*words, "--overwrite"], "a run folder")


def test_a_model_that_could_not_be_saved_is_refused_before_training(cli):
    assert_refused(cli, [*TRAIN, "net.toml/m"], "no folder that can be written")
    assert_refused(cli, [*TRAIN, "m.mat", "--mirror"], "simpleNN cannot")


def test_a_pipe_a_link_and_a_private_file_stay_what_they_are(cli):
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    Path("private.csv").touch(0o600)
    Path("link.csv").symlink_to("private.csv")
    assert [cli(*COMMANDS["p.csv"], name)[0] for name in ("pipe", "link.csv")] == [0, 0]
    reader.join(10)
    assert received == [Path("private.csv").read_text()]
    assert (Path("pipe").is_fifo(), stat.S_IMODE(os.stat("link.csv").st_mode)) == (True, 0o600)


def test_copies_of_training_images_are_counted_apart(cli, run):
    (x, y), (new, labels) = stripes(), stripes(9, seed=7)
    test = snn.Dataset(np.concatenate([x[:21], new]), np.concatenate([y[:21], (labels + 1) % 3]))
    result = snn.train(snn.load_dataset("data.npz"), TINY, steps=5, test=test).result
    assert [result[f"test_{key}"] for key in ("accuracy", "copies", "accuracy_with_copies")] == [0, 21, 0.7]
    np.savez("mixed.npz", x=test.images / 255, y=test.labels)
    report = json.loads(cli("predict", "run", "mixed.npz", "--json")[1])
    assert [report[key] for key in ("accuracy", "count", "copies", "accuracy_with_copies")] == [0, 9, 21, 0.7]
    np.savez("same.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    assert "every one of them is an exact copy" in cli("predict", "run", "same.npz")[1]
    out = cli("train", "same.npz", "--init", "run", "--iter_max", 1)[1]
    assert ("test accuracy:" in out, "61 test images are exact copies" in out) == (False, True)


def test_new_photos_in_folders_get_predictions_with_their_names_intact(monkeypatch):
    names = np.array(["monday\u202fAM", "星期二"])
    formats.pictures(Path("new"), stripes(4, seed=3)[0], names[np.arange(4) % 2])
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert app.run(["predict", "run", "new"]) == app.run(["data", "new"]) == 0
    rows = list(csv.DictReader(sys.stdout.buffer.getvalue().decode().split("\n")[:5]))
    assert [row["file"] for row in rows] == [f"{names[i % 2]}/{i}.png" for i in range(4)]
