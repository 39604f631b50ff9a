"""From photos to a model, through a tiny vision transformer."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import simplenn_jax as snn
from simplenn_jax.base.trees import by_path
from simplenn_jax.models.network import freezing
from simplenn_jax.trained import features
from simplenn_jax.trained.pretrained import load_pretrained
from tests.cases import error, flat, stripes
from tests.data import formats
from tests.vits import features_of, write_transformer

pytestmark = pytest.mark.usefixtures("float32")
LETTERS = np.array(list("abc"))


def at_size(model, *size):
    net, mean = (
        snn.Network((*size, 3), model.net.layers),
        np.broadcast_to(model.preprocessing.mean[0, 0], (*size, 3)),
    )
    return snn.Model(net, model.params, model.labels, type(model.preprocessing)(255.0, mean))


@pytest.mark.parametrize(("family", "size"), [("dinov2", (20, 20)), ("dinov2", (8, 28)), ("vit", (12, 12))])
def test_a_checkpoint_computes_what_transformers_does(tmp_path, family, size):
    tensors = write_transformer(tmp_path / "net", family)
    images = np.random.default_rng(0).integers(0, 256, (2, *size, 3))
    found = at_size(load_pretrained(str(tmp_path / "net")), *size).features(images)
    assert error(found, np.stack([features_of(tensors, family, image) for image in images])) < 1e-5


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "side", "by_transformers"),  # The start of the class token, from transformers 5.27.
    [
        ("facebook/dinov2-small", 56, [0.3473, 1.34632, 3.02018, 0.54671]),
        ("google/vit-base-patch16-224", 48, [-0.85826, 0.18472, 0.51763, -1.76479]),
    ],
)
def test_the_real_transformers(name, side, by_transformers):
    try:
        model = load_pretrained(name)
    except snn.InputError as refusal:
        if "the hub" not in str(refusal):
            raise
        pytest.skip(str(refusal))
    image = (np.arange(side * side * 3) * 7 % 256).reshape(1, side, side, 3)
    assert at_size(model, side, side).features(image)[0, :4] == pytest.approx(by_transformers, abs=1e-4)


@pytest.fixture
def photos(cli, tmp_path, monkeypatch):
    """The folders net and set. It gives the number of images that have gone through the network so far."""
    monkeypatch.setenv("SIMPLENN_CACHE", str(tmp_path / "cache"))
    write_transformer(tmp_path / "net")
    for part, (x, y) in {"train": stripes(60), "test": stripes(30, seed=1)}.items():
        formats.pictures(tmp_path / "set" / part, x, LETTERS[y])
    counts, real = [], features.outputs_in_blocks

    def counting(net, params, images, *others, **options):
        counts.append(len(images))
        return real(net, params, images, *others, **options)

    monkeypatch.setattr(features, "outputs_in_blocks", counting)
    return lambda: sum(counts)


def test_the_whole_way(cli, photos):
    status, out, err = cli("auto", "set", "--pretrained", "net", "--out", "run", "--tensorboard", "--profile")
    assert ("no profile" in err, len(list(Path("run/tensorboard").iterdir()))) == (True, 1)
    result = json.loads(Path("run/result.json").read_bytes())
    estimate, rows = (
        result["estimate"],
        list(csv.DictReader(Path("run/held_out.csv").read_text().splitlines())),
    )
    assert (status, result["status"], estimate["method"], len(rows)) == (0, "converged", "leave-one-out", 60)
    assert (
        estimate["low"]
        < estimate["value"]
        == np.mean([row["true"] == row["predicted"] for row in rows])
        > 0.9
    )
    assert all(row["file"].startswith(f"train/{row['true']}/") for row in rows)
    assert ("with 95% confidence" in out, "iteration" in out + err, "CG" in out + err) == (True, False, False)
    sizes = {file.stem: file.stat().st_size for file in Path("run").glob("*.safetensors")}
    assert ("checkpoint" in sizes, sizes["initial"] <= sizes["model"]) == (False, True)

    assert cli(*err.partition("the same run: simplenn ")[2].splitlines()[0].split(), "--out", "again")[0] == 0
    assert json.loads(Path("again/result.json").read_bytes())["params_sha256"] == result["params_sha256"]
    shutil.rmtree("net")
    assert cli("reproduce", "run")[0] == cli("auto", "--out", "run", "--resume")[0] == 0
    assert json.loads(cli("predict", "run", "set", "--json")[1])["accuracy"] == result["test_accuracy"]
    held_out = json.loads(cli("inspect", "run", "--json")[1])["held_out"]
    assert np.trace(held_out["confusion"]) / 60 == estimate["value"]

    model, files = snn.load_model("run"), sorted(map(str, Path("set/test").glob("*/[0-9]*")))
    by_files = model.predict_proba(files)
    assert model.predict(files[0]).tolist() == model.predict([Path(files[0])]).tolist() == ["a"]
    assert error(model.predict_proba(files[:2]), by_files[:2]) < 1e-4
    assert error(np.sort(model.predict_proba("set"), 0), np.sort(by_files, 0)) < 1e-4
    assert (
        error(model.features(files) @ model.params[-1].kernel + model.params[-1].bias, model.scores(files))
        < 1e-4
    )
    assert (
        repr(model) == "Model(classification of 20x20x3 images to ['a', 'b', 'c'], 3,567 weights, from net)"
    )
    with pytest.raises(snn.InputError, match="missing.png"):
        model.predict([files[0], "missing.png"])


@pytest.mark.parametrize("options", [{}, {"balance": True, "smoothing": 0.2}])
def test_the_exact_head_is_the_minimum_of_f(photos, options):
    data, fixed = (
        snn.load_dataset("set")[np.r_[:30, 30:60:3]],
        {"pretrained": "net", "freeze": "all", "float64": True},
    )
    exact = snn.train(data, exact_head=True, C=0.5, **fixed, **options)
    newton = snn.train(data, None, snn.NewtonCG(GNsize=40, xi=1e-6), C=0.5, steps=30, **fixed, **options)
    assert error(exact.params[-1], newton.params[-1]) < 1e-3
    assert exact.result["f"] == pytest.approx(newton.result["f"])


def test_more_photos_or_a_class_cost_only_themselves(photos):
    snn.auto("set", pretrained="net", freeze="all", out="first")
    assert photos() == 90
    x, y = stripes(6, seed=2)
    formats.pictures(Path("set/train"), 255 - x[y == 0], np.array(["d", "d"]))
    model = snn.auto("set", init="first")
    assert (photos(), model.labels.tolist()) == (92, list("abcd"))
    assert (model.result["settings"]["exact_head"], model.result["estimate"]["method"]) == (
        True,
        "leave-one-out",
    )
    assert (
        model.result["params_sha256"]
        == snn.auto("set", pretrained="net", freeze="all").result["params_sha256"]
    )


def test_going_on_with_a_few_new_photos_keeps_the_rest_and_scores_only_the_new(photos):
    first, (x, y) = snn.auto("set", pretrained="net", freeze="all"), stripes(9, seed=2)
    formats.pictures(Path("more"), x[y < 2], LETTERS[y[y < 2]])
    shutil.copy("set/train/a/0.png", "more/a/old.png")
    model = snn.auto("more", init=first, freeze="all", out="run")
    assert model.accuracy(snn.load_dataset("set").test) > 0.9
    assert len(Path("run/held_out.csv").read_text().splitlines()) == 1 + 6


def test_patients_and_copies_give_no_false_certainty(cli, photos):
    """Each patient has a label by chance, and four images that are nearly the same."""
    rng = np.random.default_rng(0)
    x = rng.integers(0, 250, (12, 6, 6, 1)).repeat(4, 0)
    formats.pictures(Path("scans"), np.uint8(x + rng.integers(0, 3, x.shape)), np.array(["all"] * 48))
    lines = [f"{i}.png,P{i // 4},{'xy'[i // 4 % 2]}" for i in range(48)]
    Path("scans/labels.csv").write_text("\n".join(["file,Patient ID,finding", *lines]))

    def estimate(*flags):
        status, out, err = cli("auto", "scans", "--pretrained", "net", "--freeze", "all", "--json", *flags)
        assert (status, "stay on one side" in err) == (0, not flags)
        return json.loads(out)["estimate"]

    honest = estimate()
    assert (honest["method"], honest["low"] < 0.5, honest["high"] - honest["low"] > 0.3) == (
        "leave-one-group-out",
        True,
        True,
    )
    assert estimate("--split_by", "none")["value"] == 1
    copies = snn.Dataset(np.uint8(x), np.arange(48) // 4 % 2)
    assert snn.auto(copies, pretrained="net", freeze="all").result["estimate"]["low"] < 0.5


@pytest.mark.parametrize(("rate", "gains"), [(0.01, True), (0.3, False)])
def test_the_last_block_is_trained_and_kept_only_if_it_gains(photos, rate, gains):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 256, (400, 2, 2, 3), np.uint8).repeat(4, 1).repeat(4, 2)
    data = snn.Dataset(x, np.abs(x[:, 0, 0, 0] - 128.0))
    options = {
        "pretrained": "net",
        "resize": (8, 8),
        "freeze": 5,
        "val": 0.3,
        "keep": "gain",
        "task": "regression",
    }
    solver = snn.Adam(lr=rate, batch_size=20)
    model = snn.train(data, None, solver, steps=30 if gains else 1, devices=1, **options)
    published, place = load_pretrained("net"), freezing.fixed_depth(freezing.frozen(model.net, 5))
    assert np.array_equal(flat(model.params[:place]), flat(published.params[:place]))
    assert np.array_equal(flat(model.params[place:-1]), flat(published.params[place:-1])) != gains
    assert (
        model.result["val_r2"] > model.result["start"]["val_r2"]
        if gains
        else model.result["best_iteration"] == 0
    )


def test_a_run_folder_holds_frozen_weights_once_and_resumes_to_the_bit(photos, monkeypatch):
    monkeypatch.setattr("simplenn_jax.store.repeats._LEAST_BYTES", 500)
    options = {"pretrained": "net", "freeze": 5, "flip": True, "solver": "adam", "devices": 1}
    whole = snn.train("set", steps=2, **options)
    snn.train("set", steps=1, out="run", **options)
    frozen = by_path(whole.params)["1.kernel"].tobytes()
    stored = [
        a.tobytes()
        for file in Path("run").glob("*.safetensors")
        for a in safetensors.numpy.load_file(file).values()
    ]
    assert stored.count(frozen) == 1
    shutil.rmtree("net")
    assert snn.train(out="run", resume=True, steps=2).result["params_sha256"] == whole.result["params_sha256"]


def test_refusals(cli, photos, tmp_path):
    write_transformer(tmp_path / "swiglu", use_swiglu_ffn=True)
    write_transformer(tmp_path / "short", num_hidden_layers=1)
    write_transformer(tmp_path / "other", model_type="beit")
    for flags, message in {
        "--pretrained swiglu": "use_swiglu_ffn",
        "--pretrained short": "encoder.layer.1",
        "--pretrained other": "its architecture is beit",
        "--pretrained net --resize 10 17": "such as --resize 8 16",
        "--pretrained net --exact_head": "needs --freeze all",
        "--exact_head": "give --init or --pretrained",
        "--pretrained net --keep gain": "needs validation data",
    }.items():
        status, _, err = cli(
            "train", "set", *flags.split(), *([] if "--pre" in flags else ["--net", "Swift0"])
        )
        assert (status, message in err) == (2, True), err
