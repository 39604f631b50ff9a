import csv
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import simplenn_jax as snn
from simplenn_jax.cli.options import FLAGS
from simplenn_jax.config.config import Config
from simplenn_jax.config.options import flags_declared
from simplenn_jax.config.solvers import SOLVERS
from tests.cases import error, stripes, write_tiny_files
from tests.data import formats


@pytest.fixture
def tiny(tmp_path):
    return [*write_tiny_files(tmp_path), "--iter_max", 5, "--GNsize", 20]


def read(path):
    return json.loads(Path(path).read_text())


def test_train_then_every_command_that_takes_a_run(cli, tiny):
    status, out, err = cli("train", *tiny, "--lambda", "1/2", "--time-max=99")
    (run,) = Path("runs").iterdir()
    accuracy = read(run / "result.json")["test_accuracy"]
    assert (status, accuracy > 0.9, read(run / "config.json")["settings"]["lambda"]) == (0, True, 0.5)
    assert f"test accuracy: {100 * accuracy:.2f}%" in out
    assert "5-iter f: " in err
    assert "\x1b" not in out + err

    report = json.loads(cli("predict", run / "model.safetensors", "data.npz", "--json", "--top_k", 3)[1])
    assert (report["accuracy"], report["count"], report["top_k_accuracy"]) == (accuracy, 30, 1)
    assert np.trace(report["confusion"]) == round(30 * accuracy)
    assert cli("reproduce", run)[:2] == (0, "the weights are identical\n")
    assert cli("plot", run, run, "--out", "a.png")[0] == 0
    assert Image.open("a.png").width > 500
    assert cli("export", run, "model.jax")[0] == 0
    x, exported = stripes(4)[0], jax.export.deserialize(bytearray(Path("model.jax").read_bytes()))
    assert error(exported.call(x.astype(np.float32)), snn.load_model(run).predict_proba(x)) < 1e-5

    assert cli("train", "--out", run, "--resume", "--iter_max", 6)[0] == 0
    assert read(run / "result.json")["iterations"] == 6
    assert "setting bsize" in cli("train", "--out", run, "--resume", "--bsize", 3)[2]
    np.savez("data.npz", *stripes(seed=3))
    status, out, _ = cli("reproduce", run)
    assert (status, "first at iteration 1" in out, "changed: the training data" in out) == (1, True, True)


def test_the_tensorflow_scripts_command_lines(cli, tiny, tmp_path):
    x, y = stripes()
    data = formats.mat(tmp_path, Z=formats.rows(x), y=y + 1)
    arguments = "--optim SGD --lr 0.1 --loss CrossEntropy --epoch_max 30 --bsize 16 --GNsize 9 --C 10"
    arguments += " --dim 6 6 1 --net net.toml"
    status, _, err = cli(
        "train",
        *arguments.split(),
        "--train_set",
        data,
        "--val_set",
        data,
        "--model",
        "saved/model.ckpt",
        "--log",
        "a.log",
        "--screen_log_only",
    )
    assert (status, "--log has no effect" in err, "no use for --GNsize" in err) == (0, True, True)
    status, out, _ = cli(
        "predict",
        "--model",
        "saved/model.ckpt",
        "--test_set",
        data,
        "--bsize",
        9,
        "--loss",
        "MSELoss",
        "--dim",
        6,
        6,
        1,
    )
    assert (status, out.splitlines()[0]) == (0, "accuracy: 100.00% of 61 images")


def test_labels_and_names_stay_text(cli, tiny, tmp_path):
    x, y = stripes()
    names = np.array(["=1+1", "[bold]$\\x$", "\x1b[31m<b>"])
    formats.pictures(tmp_path / "pictures", x, names[y])
    assert cli("train", "pictures", *tiny[1:], "--out", "run")[0] == 0
    shown = cli("data", "pictures")[1] + cli("predict", "run", "pictures", "--out", "p.csv")[1]
    assert ("\x1b" not in shown, shown.count("[bold]$\\x$"), "\\x1b[31m<b>" in shown) == (True, 3, True)
    first = next(csv.DictReader(Path("p.csv").read_text().splitlines()))
    assert (first["file"], first["label"]) == ("'=1+1/0.png", "'=1+1")
    assert sum(float(value) for name, value in first.items() if name.startswith("p(")) == pytest.approx(1)
    assert cli("predict", "run", "pictures/=1+1/3.png")[1].splitlines()[1].startswith("3.png,'=1+1,")
    np.save("bare.npy", x[:3])
    assert json.loads(cli("predict", "run", "bare.npy", "--json")[1]) == {
        "accuracy": None,
        "count": 3,
        "labels": names.tolist(),
    }


def test_libsvm_files_share_their_index_base_with_one_another_and_the_model(cli, tiny, tmp_path):
    x, y = stripes()
    x[:, 0, 0] = 9
    formats.write(tmp_path / "test.t", formats.libsvm_text(x, y, base=0))
    x[:, 0, 0] = 0
    formats.write(tmp_path / "train.t", formats.libsvm_text(x, y, base=0))
    assert cli("train", "train.t", *tiny[1:], "--test", "test.t", "--dim", 6, 6, 1, "--out", "run")[0] == 0
    model = snn.load_model("run")
    assert (model.reading["index_base"], error(model.preprocessing.mean, x.mean(0) / 255) < 1e-12) == (
        0,
        True,
    )


def test_data_says_what_it_understood(cli, tiny):
    facts = json.loads(cli("data", "data.npz", "--json")[1])
    assert [facts[key] for key in ("count", "shape", "scale", "test_count")] == [61, [6, 6, 1], 255, 30]
    assert facts["classes"] == [
        {"label": 0, "count": 21},
        {"label": 1, "count": 20},
        {"label": 2, "count": 20},
    ]
    assert Image.open("samples.png").width > 500


def test_divergence_exits_with_1_and_keeps_a_finite_model(cli, tiny):
    status, _, err = cli("train", *tiny[:5], "--solver", "sgd", "--lr", 1000, "--out", "run")
    assert (status, "lower learning rate" in err, read("run/result.json")["status"]) == (1, True, "diverged")
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(snn.load_model("run").params))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--C 0", "C must be a number in (0, inf]"),
        ("--xi abc", "xi must be a number"),
        ("--solver newtn", "did you mean 'newton'"),
        ("--bsize 0", "bsize"),
        ("--memory lots", "such as 2GB"),
        ("--memory 50MB", "the limit is 50 MB"),
        ("--val 1.5", "share"),
        ("--test absent.mat", "absent.mat: no such file"),
        ("--dim 5 5 1", "(5, 5, 1)"),
        ("--Jacobian 0 --product stored", "contradicts"),
        ("--shift 6", "out of sight"),
        ("--resume", "--out"),
        ("--out net.toml", "net.toml"),
    ],
)
def test_bad_input_exits_with_2_in_one_line(cli, tiny, arguments, message):
    status, out, err = cli("train", *tiny, *arguments.split())
    assert (status, out) == (2, "")
    assert err.splitlines()[-1].startswith("error: ")
    assert message in err.splitlines()[-1]
    assert not Path("runs").exists()


def test_memory_needs_no_data(cli):
    arguments = [
        "memory",
        "--net",
        "VGG19",
        "--dim",
        224,
        224,
        3,
        "--instances",
        10**6,
        "--classes",
        1000,
        "--memory",
        "2GB",
    ]
    report = json.loads(cli(*arguments, "--json")[1])
    assert sum(layer["parameters"] for layer in report["layers"]) == 143_667_240
    assert (report["fits"], report["peak_bytes"] > 224 * 224 * 3 * 10**6) == (False, True)
    assert "it does not fit" in cli(*arguments)[1]


def test_a_file_of_labels_is_not_used_for_the_test_images(cli, tiny):
    x, y = stripes()
    for name, array in {"a": x, "b": y, "other": x[::-1]}.items():
        np.save(f"{name}.npy", array)
    status, _, err = cli("train", "a.npy", "--y_key", "b.npy", "--test", "other.npy", *tiny[1:])
    assert (status, "other.npy: it holds no labels" in err) == (2, True)


def test_the_command_has_every_option_of_ours():
    ours = [cls for cls in SOLVERS.values() if cls.__module__.startswith("simplenn_jax")]
    assert {name for cls in ours for name in flags_declared(cls)} | set(Config().settings()) <= set(FLAGS)


def test_the_help_is_in_groups_and_fits_each_command(cli):
    train, auto, memory, profile = (
        " ".join(cli(name, "--help")[1].split()) for name in ("train", "auto", "memory", "profile")
    )
    titles = ["Options:", "Data and network:", "When to stop:", "Reading DATA:", "sgd and adam:"]
    assert sorted(titles, key=train.index) == titles
    assert ["seconds of training. Default: 60." in text for text in (train, auto)] == [False, True]
    assert ["Default: CNN_4layers" in text for text in (train, auto)] == [True, False]
    assert [("--GNsize" in text, "--seed" in text) for text in (memory, profile)] == [(True, False)] * 2
    assert cli("memory", "--dim", 8, 8, 1, "--seed", 3)[0] == 0


@pytest.mark.parametrize(("chunk", "warns"), [(4, True), (64, False)])
def test_two_chunk_sizes_get_a_warning(cli, tiny, chunk, warns):
    _, out, err = cli("memory", *tiny, "--chunk", chunk, "--bsize", 64, "--json")
    assert (json.loads(out)["chunk"], "--chunk is ignored" in err) == (64, warns)
