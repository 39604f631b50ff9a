"""timm's ResNets as networks of our layers. Their depth and widths are read from the tensors' shapes."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.trees import PyTree, by_path
from simplenn_jax.data.images import Dim, check_dim
from simplenn_jax.data.preprocessing import Preprocessing
from simplenn_jax.models.network.layer import Layer, Weights
from simplenn_jax.models.network.layers.activations import Relu
from simplenn_jax.models.network.layers.batchnorm import BatchNorm, Normalisation
from simplenn_jax.models.network.layers.conv import Conv
from simplenn_jax.models.network.layers.dense import Dense
from simplenn_jax.models.network.layers.pooling import GlobalAvgPool, MaxPool
from simplenn_jax.models.network.layers.rescale import Rescale
from simplenn_jax.models.network.layers.residual import Residual
from simplenn_jax.models.network.network import Network, param_shapes

# Layers, each with its weights.
Stack = list[tuple[Layer, PyTree]]
_RELU: Stack = [(Relu(), ())]
_IMAGENET = {"input_size": [3, 224, 224], "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
# The arguments of timm's ResNet: those that we need not read, and the values that leave the others plain.
_SEEN_IN_SHAPES = ("layers", "channels", "in_chans", "num_classes", "base_width")
_ONLY_IN_TRAINING = ("drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last")
_PLAIN = {"global_pool": "avg", "output_stride": 32, "cardinality": 1}


def check_architecture(config: Any) -> None:
    """By name, because variants such as blurred pooling have the same tensors."""
    name = config.get("architecture") if isinstance(config, dict) else None
    if not re.fullmatch(r"resnet\d+|wide_resnet\d+_2", str(name)):
        what = f"its architecture is {name}" if name else "its config.json is not timm's"
        raise InputError(f"{what}; only timm's plain ResNets can be built, such as timm/resnet18.a1_in1k")
    arguments = {"global_pool": config.get("global_pool")} | (config.get("model_args") or {})
    for key, value in arguments.items():
        if key not in _SEEN_IN_SHAPES + _ONLY_IN_TRAINING and value not in (None, _PLAIN.get(key)):
            raise InputError(
                f"its config.json sets {key} to {value!r}; only timm's plain ResNets can be built"
            )


def _preprocessing_of(config: Mapping[str, Any], channels: int) -> tuple[Dim, np.ndarray, np.ndarray]:
    """The shape, mean and deviation of the input. Older files have them at their top level."""
    given = config.get("pretrained_cfg") or config
    about = {key: given.get(key) or default for key, default in _IMAGENET.items()}
    mean, deviation = (np.array(about[key], float) for key in ("mean", "std"))
    if len(mean) != channels:
        mean, deviation = np.full(channels, mean.mean()), np.full(channels, deviation.mean())
    return check_dim((*about["input_size"][1:], channels)), mean, deviation


class _Tensors:
    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self.left = {name: t for name, t in tensors.items() if not name.endswith("num_batches_tracked")}

    def take(self, name: str, rank: int = 1) -> np.ndarray:
        if name not in self.left or self.left[name].ndim != rank or not np.isfinite(self.left[name]).all():
            raise InputError(f"its weights are not a plain ResNet's: {name} is missing or unusable")
        return self.left.pop(name).astype(np.float32, copy=False)

    def normalised(self, convolution: str, norm: str, stride: int) -> Stack:
        kernel = np.ascontiguousarray(self.take(f"{convolution}.weight", 4).transpose(2, 3, 1, 0))
        statistics = [
            self.take(f"{norm}.{part}") for part in ("weight", "bias", "running_mean", "running_var")
        ]
        return [
            (Conv(kernel.shape[3], len(kernel), stride, len(kernel) // 2, bias=False), Weights(kernel, None)),
            (BatchNorm(running=True), Normalisation(*statistics)),
        ]

    def block(self, name: str, stride: int) -> Stack:
        count, body = 3 if f"{name}.conv3.weight" in self.left else 2, []
        for number in range(1, count + 1):  # The stride is in the first 3x3 convolution.
            body += self.normalised(
                f"{name}.conv{number}", f"{name}.bn{number}", stride if number == count - 1 else 1
            )
            body += _RELU * (number < count)
        projects = stride > 1 or f"{name}.downsample.0.weight" in self.left
        shortcut = self.normalised(f"{name}.downsample.0", f"{name}.downsample.1", stride) if projects else []
        (layers, shortcuts), weights = (
            [tuple(pair[i] for pair in s) for s in (body, shortcut)] for i in (0, 1)
        )
        return [(Residual(layers, shortcut=shortcuts), tuple(weights)), *_RELU]


def build_resnet(
    config: Mapping[str, Any], given: Mapping[str, np.ndarray]
) -> tuple[Network, PyTree, Preprocessing]:
    tensors = _Tensors(given)
    stem = tensors.normalised("conv1", "bn1", 2)
    shape, mean, deviation = _preprocessing_of(config, channels=given["conv1.weight"].shape[1])
    stack: Stack = [(Rescale(tuple((1 / deviation).tolist())), ())]
    stack += [*stem, *_RELU, (MaxPool(3, 2, padding=1), ())]
    for stage in range(1, 5):
        for number in itertools.takewhile(
            lambda n, s=stage: f"layer{s}.{n}.conv1.weight" in given, itertools.count()
        ):
            stack += tensors.block(f"layer{stage}.{number}", 2 if stage > 1 and number == 0 else 1)
    if "fc.weight" in given:
        head = Weights(np.ascontiguousarray(tensors.take("fc.weight", 2).T), tensors.take("fc.bias"))
    else:
        width = Network(shape, (*(layer for layer, _ in stack), GlobalAvgPool())).outputs
        head = Weights(np.zeros((width, 2), np.float32), np.zeros(2, np.float32))
    layers, params = zip(*stack, (GlobalAvgPool(), ()), (Dense(len(head.bias)), head), strict=True)
    net, found = Network(shape, layers), by_path(params)
    wanted = by_path(param_shapes(net))
    if odd := [
        *tensors.left,
        *(path for path in wanted if path not in found or wanted[path].shape != found[path].shape),
    ]:
        raise InputError(f"its weights are not a plain ResNet's: {odd[0]} does not fit")
    return net, params, Preprocessing(255.0, np.broadcast_to(mean, shape), 255.0)
