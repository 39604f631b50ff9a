"""onnxruntime gives our probabilities."""

import dataclasses
import json

import jax
import numpy as np
import onnx
import onnxruntime
import pytest

import simplenn_jax as snn
from simplenn_jax.data.preprocessing import Preprocessing
from simplenn_jax.models.network.layer import LAYER_TYPES
from simplenn_jax.tasks.calibration import Calibration
from simplenn_jax.trained.onnx_layers import WRITERS
from simplenn_jax.trained.pretrained import load_pretrained
from tests.cases import KEY, TINY
from tests.resnets import write_resnet
from tests.vits import write_transformer

pytestmark = pytest.mark.usefixtures("float32")
OTHERS = (
    snn.Conv(6, 2, 1, 1),
    snn.LocalResponseNorm(4, 0.5),
    snn.Tanh(),
    snn.LocalResponseNorm(2, 0.5, region="within"),
    snn.GroupNorm(3),
    snn.Residual((snn.Conv(4, 3, 2, 1), snn.Sigmoid())),
    snn.AvgPool(2, 1),
    snn.Dropout(),
    snn.Dense(4),
    snn.GroupNorm(1),
    snn.Residual((snn.Dense(3),)),
    snn.Softmax(),
)


def drawn(net, peak=255.0, low=0.0):
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda leaf: np.float32(leaf + rng.uniform(0, 0.05, leaf.shape)), snn.init_params(KEY, net)
    )
    return snn.Model(
        net, params, ["a", "b", "é"], Preprocessing(peak, rng.random(net.input_shape), peak, low)
    )


def agrees(model, path, x=None):
    if x is None:
        x = np.random.default_rng(1).integers(0, 256, (3, *model.net.input_shape), np.uint8)
    model.save(path)
    onnx.checker.check_model(path, full_check=True)
    session, wanted = onnxruntime.InferenceSession(path), model.predict_proba(x)
    assert json.loads(session.get_modelmeta().custom_metadata_map["labels"]) == model.labels.tolist()
    assert np.ptp(wanted, axis=0).max() > 1e-3
    return all(
        np.abs(session.run(["probabilities"], {"images": x[:n]})[0] - wanted[:n]).max() < 1e-5 for n in (1, 3)
    )


@pytest.mark.parametrize("net", [snn.preset("Swift0", (13, 12, 3), 3), snn.Network((7, 9, 2), OTHERS)])
def test_networks_with_mirroring_and_calibration(tmp_path, net):
    model = dataclasses.replace(drawn(net), mirror=True, calibration=Calibration(0.3, 0.8))
    assert agrees(model, tmp_path / "a.onnx")


@pytest.mark.parametrize(
    "write", [write_resnet, write_transformer, lambda folder: write_transformer(folder, "vit")]
)
def test_pretrained_networks(tmp_path, write):
    write(tmp_path / "net")
    model = load_pretrained(str(tmp_path / "net"))
    head = jax.tree.map(
        lambda leaf: np.random.default_rng(0).normal(0, 0.3, leaf.shape).astype("f"), model.params[-1]
    )
    assert agrees(dataclasses.replace(model, params=(*model.params[:-1], head)), tmp_path / "a.onnx")


def test_a_model_of_units_takes_8_bits_and_one_of_another_scale_takes_floats(tmp_path):
    assert agrees(drawn(TINY, 1.0), tmp_path / "a.onnx")
    deep = np.random.default_rng(0).integers(0, 4096, (3, 6, 6, 1)).astype(np.float32)
    assert agrees(drawn(TINY, 4095.0), tmp_path / "a.onnx", deep)


def test_each_of_our_layers_has_a_form_and_ones_own_is_refused(tmp_path):
    class Doubled(snn.Relu, kind="doubled"):
        def apply(self, params, x, run):
            return 2 * x

    assert {layer for layer in LAYER_TYPES.values() if layer.__module__.startswith("simplenn_jax")} <= set(
        WRITERS
    )
    with pytest.raises(snn.InputError, match="your own layer Doubled"):
        drawn(snn.Network((6, 6, 1), (snn.Residual((Doubled(),)), snn.Dense(3)))).save(tmp_path / "a.onnx")
    assert not (tmp_path / "a.onnx").exists()
