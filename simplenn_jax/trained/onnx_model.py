"""A whole model as ONNX: its preprocessing, its network, the mirroring, and the calibration or the units."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.written import Kind
from simplenn_jax.data.kinds import CLASSIFICATION, KINDS, MULTILABEL
from simplenn_jax.models.network.layer import Layer
from simplenn_jax.models.network.layers.activations import Softmax
from simplenn_jax.models.network.network import Network
from simplenn_jax.tasks.calibration import Calibration

try:
    from onnx import TensorProto, helper

    from simplenn_jax.trained.onnx_layers import OPSET, WRITERS, Graph, through
except ImportError:
    raise InputError('ONNX needs the extra `onnx`; run: pip install "simplenn-jax[onnx]"') from None

if TYPE_CHECKING:
    from simplenn_jax.trained.model import Model

_IR_VERSION = 8  # That of the opset, so that older runtimes open the file.


def _check_layers(layers: Iterable[Layer]) -> None:
    for layer in layers:
        if type(layer) not in WRITERS:
            raise InputError(
                f"ONNX has no form of your own layer {type(layer).__name__}; a .jax file can hold any layer"
            )
        _check_layers(part for part in jax.tree.leaves(list(vars(layer).values())) if isinstance(part, Layer))


def check_expressible(net: Network, task: str) -> None:
    if task not in KINDS:
        raise InputError(f"ONNX has no form of your own task {task}")
    _check_layers(net.layers)


def _eight_bit_factor(model: "Model") -> float | None:
    """What takes 8-bit pixels to the scale of the training data; None if it had no such scale."""
    learnt = model.preprocessing
    if learnt is None:
        return None
    return 1.0 if learnt.takes_8_bits or not learnt.peak else 1 / 255 if learnt.takes_units else None


def _scores(g: Graph, model: "Model") -> str:
    x, learnt = g("Cast", "images", to=TensorProto.FLOAT), model.preprocessing
    if learnt is not None:
        is_uniform = (learnt.mean == learnt.mean[:1, :1]).all()
        x = g("Div", x, learnt.scale / (_eight_bit_factor(model) or 1))
        x = g("Sub", x, learnt.mean[0, 0] if is_uniform else learnt.mean)
    if model.mirror:
        backwards = g.whole(*reversed(range(model.net.input_shape[1])))
        x = g("Concat", x, g("Gather", x, backwards, axis=2), axis=0)
    net = model.net
    end = len(net.layers) - isinstance(net.layers[-1], Softmax)
    params = jax.tree.map(np.float32, net.with_own_paths(model.params))
    z = through(g, net.layers[:end], params[:end], x, net.input_shape)
    if model.mirror:
        z = g("ReduceMean", g("Reshape", z, g.whole(2, -1, net.outputs)), axes=(0,), keepdims=0)
    return z


def _output(g: Graph, model: "Model", z: str) -> tuple[str, int]:
    """Its name and type."""
    sharpness, power, shifts = model.calibration or Calibration(1.0)
    if model.task == CLASSIFICATION:
        gaps = g("Sub", g("ReduceMax", z, axes=(1,)), z)
        logits = g("Mul", g("Pow", gaps, power), -sharpness)
        return g("Softmax", logits, axis=1, output="probabilities"), TensorProto.FLOAT
    if model.task == MULTILABEL:
        return g("Sigmoid", g.affine(z, sharpness, shifts or 0), output="probabilities"), TensorProto.FLOAT
    assert model.units is not None
    # In float32, a large offset would swallow the digits that matter.
    centre, spread = (g.constant(each, np.float64) for each in model.units)
    scaled = g("Mul", g("Cast", z, to=TensorProto.DOUBLE), spread)
    return g("Add", scaled, centre, output="values"), TensorProto.DOUBLE


def _metadata(model: "Model") -> dict[str, Any]:
    rows, columns, _ = model.net.input_shape
    return {
        "labels": json.dumps(model.labels.tolist()),
        "task": model.task,
        "resize": "crop" if model.reading.get("crop", True) else "stretch",
        "size": json.dumps([rows, columns]),
        "resample": "bicubic",
    }


def dump(model: "Model") -> bytes:
    g = Graph()
    name, kind = _output(g, model, _scores(g, model))
    pixels = TensorProto.FLOAT if _eight_bit_factor(model) is None else TensorProto.UINT8
    images = helper.make_tensor_value_info("images", pixels, ["n", *model.net.input_shape])
    output = helper.make_tensor_value_info(name, kind, ["n", model.net.outputs])
    found = helper.make_model(
        helper.make_graph(g.nodes, "model", [images], [output], g.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name=Kind.EXPORT.mark,
    )
    helper.set_model_props(found, _metadata(model))
    return found.SerializeToString()
