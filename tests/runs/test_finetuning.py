import http.server
import json
import socket
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import simplenn_jax as snn
from simplenn_jax.base.trees import by_path
from simplenn_jax.config.config import configured
from simplenn_jax.data.dataset import held_out_rows
from simplenn_jax.data.resizing import resized
from simplenn_jax.recipes import choosing, finetuning
from simplenn_jax.recipes.speed import Speed
from simplenn_jax.runs.stages.load import load
from simplenn_jax.tasks.classification import Classification
from simplenn_jax.trained import pretrained
from simplenn_jax.trained.pretrained import load_pretrained
from tests import oracle
from tests.cases import KEY, TINY, error, flat, spawn, stripes, tiny_problem
from tests.data import formats
from tests.resnets import DEVIATION, MEAN, as_torch_computes, write_resnet

pytestmark = pytest.mark.usefixtures("float32")
ABOUT = {"input_size": [3, 24, 24], "mean": [0.25] * 3, "std": [0.5] * 3}


@pytest.mark.parametrize("bottleneck", [False, True])
def test_a_checkpoint_computes_what_timm_does(tmp_path, bottleneck):
    tensors, images = (
        write_resnet(tmp_path / "net", bottleneck),
        np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3)),
    )
    model = load_pretrained(str(tmp_path / "net"))
    assert error(model.scores(images), as_torch_computes(tensors, images)) < 1e-5
    x = np.float32(images / 255 - MEAN)
    assert error(oracle.forward(model.net.layers, model.params, x), model.scores(images)) < 1e-2 ** (
        1 + (jax.default_backend() == "cpu")
    )


@pytest.mark.hub
def test_the_real_resnet18():
    from huggingface_hub import hf_hub_download

    model, images = (
        load_pretrained("timm/resnet18.a1_in1k"),
        np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3)),
    )
    tensors = safetensors.numpy.load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    net, deviation = snn.Network((64, 64, 3), model.net.layers), np.array([0.229, 0.224, 0.225])
    z = snn.feedforward(net, model.params, np.float32((images / 255 - MEAN) / DEVIATION * deviation))
    assert np.abs(z - as_torch_computes(tensors, images)).max() < 1e-4
    assert (len(model.pretrained["revision"]), model.preprocessing.mean[0, 0].tolist()) == (
        40,
        [0.485, 0.456, 0.406],
    )


@pytest.fixture
def photos(tmp_path):
    write_resnet(tmp_path / "net")
    x, y = stripes(48)
    formats.pictures(tmp_path / "set", x, np.array(["a", "b", "c"])[y])
    return x


def test_auto_fits_a_head_that_stands_alone_and_repeats(cli, photos, tmp_path):
    status, _, err = cli("auto", "set", "--pretrained", "net", "--freeze", "all", "--C", 1000, "--out", "run")
    assert (status, "--resize 16 16" in err) == (0, True), err
    published, config = load_pretrained("net"), json.loads(Path("run/config.json").read_bytes())
    assert config["pretrained"] == published.pretrained
    (tmp_path / "net").rename("gone")
    model = snn.load_model("run")
    assert np.array_equal(flat(model.params[:-1]), flat(published.params[:-1]))
    assert json.loads(cli("predict", "run", "set", "--json")[1])["accuracy"] > 0.9
    assert (model.predict(photos) == np.array(["a", "b", "c"])[stripes(48)[1]]).mean() > 0.9
    assert cli("reproduce", "run")[0] == 0


@pytest.mark.parametrize(("freeze", "flip"), [(4, False), (3, True)])
def test_frozen_layers_stay_and_the_rest_is_pulled_toward_the_published(tmp_path, photos, freeze, flip):
    data, options = (
        snn.Dataset(*stripes(48)),
        {"pretrained": tmp_path / "net", "freeze": freeze, "flip": flip},
    )
    solver = snn.SGD(lr=0.01, batch_size=16)
    model = snn.train(data, None, solver, steps=4, C=1 / 2400, devices=1, calibrate=True, **options)
    before, after = by_path(load_pretrained(str(tmp_path / "net")).params[:-1]), by_path(model.params)
    kernels = [path for path in before if path.endswith("kernel")]
    assert [bool((before[p] == after[p]).all()) for p in kernels] == [i < freeze for i in range(6)]
    assert all((before[p] == after[p]).all() for p in before if p.endswith(("mean", "variance")))
    # Each step halves the distance from the anchor, which for the head is zero.
    assert error([after[p] for p in before], list(before.values())) < 0.02
    assert (np.linalg.norm(model.params[-1].kernel) < 0.1, model.calibration.sharpness > 0) == (True, True)


def test_a_new_head_or_a_notice(cli, tmp_path):
    x, y = stripes()
    snn.Model(TINY, snn.init_params(KEY, TINY), np.arange(3)).save("old.safetensors")
    for labels, flags, said in (
        (y, [], "head is kept"),
        (y, ["--new_head"], "a new head"),
        (y % 2 + 7, [], "a new head"),
    ):
        np.savez("a.npz", x=x / 255, y=labels)
        status, _, err = cli(
            "train", "a.npz", "--init", "old.safetensors", "--iter_max", 0, "--model", "new", *flags
        )
        old, new = snn.load_model("old.safetensors"), snn.load_model("new")
        assert (status, said in err, new.labels.tolist()) == (0, True, np.unique(labels).tolist())
        assert np.array_equal(flat(old.params[:-1]), flat(new.params[:-1]))
        assert np.array_equal(old.params[-1].kernel, new.params[-1].kernel) == (said == "head is kept")


def test_what_cannot_be_built_is_refused(tmp_path, monkeypatch):
    tensors = write_resnet(tmp_path / "extra") | {"layer1.0.se.fc1.weight": np.ones(3)}
    safetensors.numpy.save_file(
        {name: np.float32(t)[...] for name, t in tensors.items()}, tmp_path / "extra/model.safetensors"
    )
    write_resnet(tmp_path / "blurred", architecture="resnetblur18")
    write_resnet(tmp_path / "pickled")
    (tmp_path / "pickled/model.safetensors").rename(tmp_path / "pickled/pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    monkeypatch.chdir(tmp_path)
    for name, message in {
        "extra": "se.fc1",
        "blurred": "resnetblur18",
        "pickled": "never loaded",
        "timm/a": r"\[pretrained\]",
        "a": "no folder",
    }.items():
        with pytest.raises(snn.InputError, match=message):
            load_pretrained(name)


def test_without_a_network_the_refusal_says_what_to_do(tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
            "no_proxy": "127.0.0.1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        process = spawn("train", "--pretrained", "timm/resnet18.a1_in1k")
        assert ("cannot be reached" in process.communicate()[1], process.returncode) == (True, 2)


def test_class_weights_count_as_repeated_instances():
    params, x, y = tiny_problem(9)
    rows, weights = np.concatenate([np.arange(9), np.flatnonzero(y == 1)]), np.array([1, 2, 1]) * 9 / 12

    def results(rows, **options):
        objective = snn.Objective(TINY, "cross-entropy", C=np.inf, devices=1, **options)
        return snn.value_and_grad(objective, params, x[rows], y[rows]), snn.gauss_newton(
            objective, params, x[rows], y[rows]
        )(params)

    assert error(results(np.arange(9), class_weights=weights), results(rows)) < 1e-5


def test_balance_and_patience(cli):
    x, y = stripes(300)
    rows = (y == 0) | (np.arange(300) < 24)
    data = snn.Dataset(
        x[rows],
        y[rows],
        snn.Dataset(stripes(300, seed=1)[0][rows], y[rows]),
        val=snn.Dataset(x[rows][:60], y[rows][:60]),
    )
    plain, balanced = (
        snn.train(data, TINY, C=0.02, balance=b, patience=3, keep="best", GNsize=116, devices=1)
        for b in (False, True)
    )
    recalls = [np.mean(plain.predict(data.test.images[data.labels == c]) == c) for c in range(3)]
    assert plain.result["test_balanced_accuracy"] == pytest.approx(np.mean(recalls))
    assert balanced.result["test_balanced_accuracy"] > plain.result["test_balanced_accuracy"] + 0.2
    assert (balanced.result["status"], len(balanced.history) - balanced.result["best_iteration"]) == (
        "no_improvement",
        3,
    )
    with pytest.raises(snn.InputError, match="--patience needs validation"):
        snn.train(data, TINY, patience=2, val="none")


def test_the_sample_for_a_new_head_is_unrelated_to_a_split():
    labels = np.arange(2000) % 10
    rows = Classification(np.arange(10)).head_sample(labels)
    assert np.bincount(labels[rows]).tolist() == [25] * 10
    assert 0.1 < held_out_rows(labels, 0.2, 0)[rows].mean() < 0.3


@pytest.mark.parametrize(
    ("count", "gflop", "accuracy", "freeze"),
    [(134, 1e-5, 0.5, "all"), (134, 1e3, 0.95, "all"), (133, 1e3, 0.5, "all"), (134, 1e3, 0.5, 0)],
)
def test_auto_goes_deeper_only_where_time_and_images_allow_and_the_head_falls_short(
    tmp_path, photos, monkeypatch, count, gflop, accuracy, freeze
):
    monkeypatch.setattr(finetuning, "_head_merit", lambda config, inputs: accuracy)
    loaded = load(configured({"data": snn.Dataset(*stripes(count)), "pretrained": tmp_path / "net"}))
    assert finetuning._depth(*loaded, gflop).value == freeze


def test_only_deeper_layers_take_enlarged_images_at_a_smaller_size(tmp_path):
    write_resnet(tmp_path / "net", side=224)
    rng, labels = np.random.default_rng(0), np.array(list("abab"))
    enlarged = resized(rng.integers(0, 256, (4, 12, 12, 3), np.uint8), (224, 224, 3), True)
    one_sharp = np.concatenate([enlarged[:3], rng.integers(0, 256, (1, 224, 224, 3), np.uint8)])
    for name, images in (("enlarged", enlarged), ("one-sharp", one_sharp)):
        formats.pictures(tmp_path / name, images, labels)

    def side(name, **flags):
        given, speed = {"data": tmp_path / name, "pretrained": tmp_path / "net", **flags}, Speed(50, None)
        _, inputs = load(configured(given), sizing=choosing.sizing(given, speed))
        return (choosing.true_size(given, inputs, speed) or inputs.train.dim)[0]

    assert side("enlarged", freeze=0) == 96
    assert side("enlarged", freeze="all") == side("enlarged") == side("one-sharp", freeze=0) == 224
    assert side("enlarged", freeze=0, resize=(160, 160)) == 160


@pytest.mark.parametrize(
    ("accuracy", "freeze", "expected"),
    [(0.95, 0, {"epoch_max"}), (0.8, 0, {"smoothing", "shift"}), (0.8, 3, {"smoothing"})],
)
def test_deeper_layers_are_regularised_by_how_well_the_head_does(
    tmp_path, photos, monkeypatch, accuracy, freeze, expected
):
    monkeypatch.setattr(finetuning, "_head_merit", lambda config, inputs: accuracy)
    values = {"freeze": freeze, "bfloat16": False, "flip": False}
    loaded = load(configured({"data": snn.Dataset(*stripes(48)), "pretrained": tmp_path / "net"}))
    for choice in finetuning.finetuning_rules(*loaded, values, 100):
        values[choice.flag] = choice.value
    assert {flag for flag in ("epoch_max", "smoothing", "shift") if values.get(flag)} == expected


@pytest.mark.parametrize(("status", "tries", "message"), [(503, 3, "busy or down"), (404, 1, "gives no")])
def test_a_hub_that_is_down_is_tried_again_and_named(tmp_path, monkeypatch, status, tries, message):
    import huggingface_hub

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(status)

    asked = []
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_url", lambda *a, **k: f"http://127.0.0.1:{server.server_port}/a"
        )
        monkeypatch.setattr(pretrained, "_WAITS", (0, 0))
        with pytest.raises(snn.InputError, match=message):
            load_pretrained("nobody/nothing")
        server.shutdown()
    assert len(asked) == tries


@pytest.mark.parametrize(
    "config",
    [
        {"model_args": {"in_chans": 3, "num_classes": 5, "global_pool": "avg"}, "pretrained_cfg": ABOUT},
        {"model_args": None, "pretrained_cfg": ABOUT},
        ABOUT,
    ],
)
def test_each_form_of_timms_config(tmp_path, config):
    write_resnet(tmp_path / "net")
    (tmp_path / "net/config.json").write_text(json.dumps({"architecture": "resnet18", **config}))
    model = load_pretrained(str(tmp_path / "net"))
    assert (model.net.input_shape, model.preprocessing.mean[0, 0].tolist()) == ((24, 24, 3), [0.25] * 3)
