"""simpleNN's models: a MATLAB struct whose images are stored column by column.

With row i, column j, channel c and filter size h, a convolution's weight is W[out, i + h j + h^2 c].
The first dense layer's input index is c + channels (i + rows j).
"""

import io
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

from simplenn_jax.base.errors import InputError, notice
from simplenn_jax.base.written import Kind
from simplenn_jax.data.labels import clean_labels
from simplenn_jax.data.limits import check_room
from simplenn_jax.data.preprocessing import Preprocessing
from simplenn_jax.models.network.layer import PyTree, Shape, Weights, with_shapes
from simplenn_jax.models.network.layers.activations import Relu, Softmax
from simplenn_jax.models.network.layers.conv import Conv
from simplenn_jax.models.network.layers.dense import Dense
from simplenn_jax.models.network.layers.dropout import Dropout
from simplenn_jax.models.network.layers.pooling import MaxPool
from simplenn_jax.models.network.network import Network
from simplenn_jax.store.networks import CONFIG_KEYS, PER_CONV, from_config
from simplenn_jax.store.storage import FORMAT_VERSION, check_version


def _swap_rows_and_columns(matrix: np.ndarray, shape: Shape) -> np.ndarray:
    """For a dense kernel whose inputs are images of `shape`."""
    return matrix.reshape(*shape, -1).swapaxes(0, 1).reshape(matrix.shape) if len(shape) == 3 else matrix


def _weights(net: Network, struct: Any, dtype: Any) -> PyTree:
    pairs, params = zip(struct["weight"].ravel(), struct["bias"].ravel(), strict=True), []
    for layer, shape in with_shapes(net.layers, net.input_shape):
        if not isinstance(layer, Conv | Dense):
            params.append(())
            continue
        weight, bias = (np.asarray(array, dtype) for array in next(pairs))
        if isinstance(layer, Conv):
            kernel = weight.reshape(layer.channels, shape[-1], layer.size, layer.size).T
        else:
            matrix = weight.T.reshape(math.prod(shape), layer.units)
            kernel = _swap_rows_and_columns(matrix, (*shape[1::-1], *shape[2:]))
        params.append(Weights._make((np.ascontiguousarray(kernel), bias.reshape(kernel.shape[-1]))))
    return tuple(params)


def load(path: Path) -> tuple[Network, PyTree, np.ndarray, Preprocessing | None]:
    import scipy.io

    try:
        names = [name for name, _, _ in scipy.io.whosmat(path)]
        if "model" not in names:
            raise InputError(f"it has no struct `model`, only {', '.join(names) or 'nothing'}")
        check_room([path.stat().st_size], 8, "the model")
        file = scipy.io.loadmat(
            path, variable_names=["model", "scale", "mean_image", "peak", "format_version"], spmatrix=False
        )
        struct = file["model"][0, 0]
        config = struct["net_config"][0, 0]
        net = from_config({key: config[key].ravel().astype(int).tolist() for key in CONFIG_KEYS})
        params = _weights(net, struct, np.float32 if struct["float_type"].item() == "single" else np.float64)
        labels, preprocessing = clean_labels(struct["labels"].reshape(net.outputs)), None
        if "format_version" in file:
            check_version({"format_version": int(file["format_version"].item())})
        if "format_version" in file and "scale" in file:
            mean = file["mean_image"].reshape(net.input_shape)
            preprocessing = Preprocessing(file["scale"].item(), mean, file["peak"].item() or None)
    except InputError:
        raise
    except NotImplementedError:
        raise InputError("it is a v7.3 file; in MATLAB, use save('model.mat', 'model', '-v7')") from None
    except Exception as error:  # SciPy has many errors for a damaged file.
        raise InputError(
            f"it is not a whole simpleNN model ({error}); gather a GPU's arrays before saving"
        ) from error
    return net, params, labels, preprocessing


def _config(net: Network) -> dict[str, list[int]]:
    """The .config of `net`. Dropout and a last softmax change no prediction, so they are left out."""
    rest = [(i, layer) for i, layer in enumerate(net.layers, 1) if type(layer) not in (Dropout, Softmax)]
    config: dict[str, list[int]] = {key: [] for key in (*PER_CONV, "full_neurons")}
    config["ch_input"] = [net.input_shape[2]]

    def accept(kind: type) -> Any:
        layer = rest[0][1] if rest else None
        overlaps = isinstance(layer, MaxPool) and layer.stride not in (None, layer.size)
        return rest.pop(0)[1] if type(layer) is kind and not overlaps else None

    def refuse() -> InputError:
        number, layer = rest[0] if rest else (len(net.layers), net.layers[-1])
        return InputError(
            f"simpleNN cannot express layer {number} ({layer.kind}) there: it has only convolutions with "
            "ReLU and max-pools without overlap, then dense layers with ReLU between them"
        )

    while conv := accept(Conv):
        before, relu = accept(MaxPool), accept(Relu)
        if not relu:
            raise refuse()
        pool = before or accept(MaxPool) or MaxPool(1)
        values = (conv.channels, conv.padding, conv.size, conv.stride, pool.size)
        for key, value in zip(("ch_input", *PER_CONV), values, strict=True):
            config[key].append(value)
    while dense := accept(Dense):
        config["full_neurons"].append(dense.units)
        if not rest:
            convs, denses = len(config["strides"]), len(config["full_neurons"])
            sizes = (convs + denses, convs, denses, net.input_shape[1], net.input_shape[0])
            return {key: [size] for key, size in zip(CONFIG_KEYS, sizes, strict=False)} | config
        if not accept(Relu):
            break
    raise refuse()


def _column(values: Any, dtype: Any = np.float64) -> np.ndarray:
    column = np.empty((len(values), 1), dtype)
    for row, value in enumerate(values):
        column[row, 0] = value
    return column


def check_expressible(net: Network, labels: np.ndarray, mirror: bool) -> None:
    if mirror:
        raise InputError("simpleNN cannot predict from mirror images too; train with --no_mirror")
    if labels.dtype.kind == "U":
        raise InputError("simpleNN's labels are numbers, but this model's are text")
    _config(net)


def dump(net: Network, params: PyTree, labels: np.ndarray, preprocessing: Preprocessing | None) -> bytes:
    import scipy.io

    config = _config(net) | {"nL": [net.outputs]}
    weights, biases, inputs, convolved = [], [], [], []
    for (layer, shape), pair in zip(
        with_shapes(net.layers, net.input_shape), jax.device_get(params), strict=True
    ):
        if isinstance(layer, Conv):
            weights.append(pair.kernel.T.reshape(layer.channels, -1))
            convolved.append(layer.output_shape(shape))
        elif isinstance(layer, Dense):
            weights.append(_swap_rows_and_columns(pair.kernel, shape).T)
        else:
            continue
        biases.append(np.zeros_like(weights[-1][:, :1]) if pair.bias is None else pair.bias[:, None])
        inputs += [shape] if len(shape) == 3 else []
    padding = 2 * np.array(config["wd_pad_added"])
    model: dict[str, Any] = {key: _column(values) for key, values in config.items() if key != "LF"}
    for axis, side in enumerate(("ht", "wd")):
        model[f"{side}_input"] = _column([shape[axis] for shape in inputs])
        model[f"{side}_pad"] = _column(model[f"{side}_input"][:-1, 0] + padding)
        model[f"{side}_conv"] = _column([shape[axis] for shape in convolved])
    model |= {
        "net_config": {key: _column(values).T for key, values in config.items()},
        "gpu_use": False,
        "float_type": "double" if weights[0].dtype == np.float64 else "single",
        "weight": _column(weights, object),
        "bias": _column(biases, object),
        "var_ptr": _column(np.cumsum([1, *(w.size + b.size for w, b in zip(weights, biases, strict=True))])),
        "labels": _column(labels),
    }
    variables: dict[str, Any] = {"model": model, "format_version": FORMAT_VERSION}
    if preprocessing is not None:
        variables |= {
            "scale": preprocessing.scale,
            "mean_image": preprocessing.mean,
            "peak": preprocessing.peak or 0,
        }
        notice(
            "simpleNN's models have no preprocessing, so `scale` and `mean_image` are stored beside `model`; "
            "give cnn_predict Z / scale - mean_image(:)', with Z's planes column by column"
        )
    content = io.BytesIO()
    scipy.io.savemat(content, variables)
    # The format begins with 116 bytes of free text.
    return f"MATLAB 5.0 MAT-file, {Kind.MODEL.mark}".ljust(116).encode() + content.getvalue()[116:]
