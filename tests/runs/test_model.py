import json
import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import simplenn_jax as snn
from simplenn_jax.data.preprocessing import learn
from simplenn_jax.store import storage
from tests import oracle
from tests.cases import KEY, TINY, error, flat, stripes
from tests.data import formats
from tests.objective.test_against_oracle import EVERY_LAYER

VERSION_1 = Path(__file__).with_name("version_1")
IMAGES = np.random.default_rng(0).integers(0, 256, (40, 9, 8, 2), np.uint8)


@pytest.fixture
def model():
    return snn.Model(EVERY_LAYER, snn.init_params(KEY, EVERY_LAYER), np.array(["a", "b", "c"]), learn(IMAGES))


def test_a_model_of_every_layer_saves_predicts_and_exports(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    loaded = snn.load_model(tmp_path / "model.safetensors")
    wanted = jax.nn.softmax(oracle.forward(model.net.layers, model.params, (IMAGES - IMAGES.mean(0)) / 255))
    assert loaded.net == model.net
    assert error(loaded.predict_proba(IMAGES), wanted) < 1e-12
    exported = jax.export.deserialize(loaded.export().serialize())
    assert error(exported.call(IMAGES[:7].astype(float)), wanted[:7]) < 1e-12


def test_prediction_in_many_blocks_keeps_the_order():
    x, params = stripes(13_001)[0], snn.init_params(KEY, TINY)
    assert error(snn.Model(TINY, params, np.arange(3)).scores(x), snn.feedforward(TINY, params, x)) < 1e-12


def test_top_k_accuracy(model):
    second_choices = snn.Dataset(IMAGES, model.labels[np.argsort(-model.scores(IMAGES))[:, 1]])
    assert [model.accuracy(second_choices, k) for k in (1, 2, 9)] == [0, 1, 1]


def test_images_on_another_scale_get_a_warning(model):
    with pytest.warns(snn.InputWarning, match="reaches 1 but the training data 255"):
        model.predict(IMAGES / 255)


def test_files_that_are_not_our_models_are_refused(model, tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    model.save(path)
    for content in (path.read_bytes()[:-9], pickle.dumps(model.labels), b""):
        path.write_bytes(content)
        with pytest.raises(snn.InputError, match="not a whole simplenn-jax model"):
            snn.load_model(path)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", 7)
        model.save(path)
    with pytest.raises(snn.InputError, match="version 7, and this release reads up to 2"):
        snn.load_model(path)


def open_and_resume(cli, folder, name):
    """Checks a stored run's scores, and resumes a copy of it in run/. Gives what was recorded about it."""
    shutil.copytree(folder / name, "run")
    x, y = stripes()
    np.savez("data.npz", x=x, y=y)
    expected = json.loads((folder / "expected.json").read_text())[name]
    assert error(snn.load_model("run").scores(x[:2]), np.array(expected["scores"])) < 1e-5
    limit = "--iter_max" if name == "newton" else "--epoch_max"
    assert cli("train", "data.npz", "--out", "run", "--resume", limit, 3)[0] == 0
    return expected


@pytest.mark.filterwarnings("ignore:the bits may differ")
@pytest.mark.parametrize("name", ["newton", "fast-newton", "sgd", "adam"])
def test_a_run_folder_of_format_version_1_opens_and_resumes(cli, name):
    expected = open_and_resume(cli, VERSION_1, name)
    if name == "fast-newton":  # It goes on from the same weights, by its revised method.
        before, _, after = (json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines())
        assert (after["steps"], after["f"] < 0.6 * before["f"]) == (12, True)
        shutil.copytree(VERSION_1 / name, "old")
        assert "fast-newton's method has been revised" in cli("reproduce", "old", "--data", "data.npz")[1]
    else:
        assert error(flat(snn.load_model("run").params), np.array(expected["params_after_3"])) < 1e-3
    assert cli("plot", "run")[0] == 0


def test_an_exported_mat_of_format_version_1_opens():
    x = stripes()[0][:2]
    assert (
        error(
            snn.load_model(VERSION_1 / "newton.mat").scores(x), snn.load_model(VERSION_1 / "newton").scores(x)
        )
        < 1e-6
    )


@pytest.mark.filterwarnings("ignore:the bits may differ")
@pytest.mark.parametrize("name", ["newton", "fast-newton", "sgd", "adam", "auto"])
def test_a_run_folder_of_format_version_2_opens_and_resumes(cli, name):
    expected = open_and_resume(cli, VERSION_1.with_name("version_2"), name)
    assert error(flat(snn.load_model("run").params), np.array(expected["params_after_3"])) < 1e-3


@pytest.mark.filterwarnings("ignore::simplenn_jax.InputWarning")
def test_a_run_of_format_version_1_keeps_its_parts_and_its_reading(cli, tmp_path):
    """Version 1 passed over a validation part, and over --pixel_order for images that were not flat rows."""
    x, y = stripes()
    np.savez("data.npz", x_train=x, y_train=y, x_val=x[:9], y_val=y[:9])
    formats.pictures(tmp_path / "set" / "train", x, y)
    formats.pictures(tmp_path / "set" / "valid", x[:9], y[:9])
    wanted = json.loads((VERSION_1 / "expected.json").read_text())["sgd"]["params_after_3"]
    for name in ("data.npz", "set"):
        run = shutil.copytree(VERSION_1 / "sgd", tmp_path / f"run-{name}")
        config = json.loads((run / "config.json").read_text())
        config["data"]["data"]["source"] = {
            "path": str(tmp_path / name),
            "dim": [6, 6, 1],
            "pixel_order": "column",
        }
        (run / "config.json").write_text(json.dumps(config))
        status, _, err = cli("train", "--out", run, "--resume", "--epoch_max", 3)
        assert status == 0, err
        assert error(flat(snn.load_model(run).params), np.array(wanted)) < 1e-3
