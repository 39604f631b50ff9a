import dataclasses
import pickle

import jax
import numpy as np
import pytest

import simplenn_jax as snn
from simplenn_jax.data.preprocessing import learn
from simplenn_jax.store import storage
from tests import oracle
from tests.cases import KEY, TINY, error, stripes
from tests.networks import EVERY_LAYER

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


def test_images_on_another_scale_are_converted_or_refused(model):
    assert error(model.scores(IMAGES / 255), model.scores(IMAGES)) < 1e-12
    units = dataclasses.replace(model, preprocessing=learn(np.float32(IMAGES / 255)))
    assert error(units.scores(IMAGES), units.scores(IMAGES / 255)) < 1e-6
    for other in (IMAGES / 127.5 - 1, (IMAGES - 128.0) / 64, IMAGES * 257.0):
        with pytest.raises(snn.InputError, match="the scale that the model was trained on"):
            model.predict(other)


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
    with pytest.raises(snn.InputError, match="version 7, and this release reads up to 3"):
        snn.load_model(path)
