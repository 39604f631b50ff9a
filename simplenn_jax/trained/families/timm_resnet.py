"""timm's ResNets. Their depth and widths are read from the tensors' shapes."""

import re

from simplenn_jax.base.errors import InputError
from simplenn_jax.data.images import check_dim
from simplenn_jax.models.network.layer import Weights
from simplenn_jax.models.network.layers.activations import Relu
from simplenn_jax.models.network.layers.batchnorm import BatchNorm, Normalisation
from simplenn_jax.models.network.layers.conv import Conv
from simplenn_jax.models.network.layers.pooling import GlobalAvgPool, MaxPool
from simplenn_jax.trained.families.published import (
    IMAGENET_DEVIATION,
    IMAGENET_MEAN,
    Files,
    Json,
    Published,
    Stack,
    Tensors,
    residual,
)

_RELU: Stack = [(Relu(), ())]
_IMAGENET = {"input_size": [3, 224, 224], "mean": IMAGENET_MEAN, "std": IMAGENET_DEVIATION}
# The arguments of timm's ResNet: those that we need not read, and the values that leave the others plain.
_SEEN_IN_SHAPES = ("layers", "channels", "in_chans", "num_classes", "base_width")
_ONLY_IN_TRAINING = ("drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last")
_PLAIN = {"global_pool": "avg", "output_stride": 32, "cardinality": 1}


def describes(config: Json) -> bool:
    """By name, because variants such as blurred pooling have the same tensors."""
    return re.fullmatch(r"resnet\d+|wide_resnet\d+_2", str(config.get("architecture"))) is not None


def _check_arguments(config: Json) -> None:
    arguments = {"global_pool": config.get("global_pool")} | (config.get("model_args") or {})
    for key, value in arguments.items():
        if key not in _SEEN_IN_SHAPES + _ONLY_IN_TRAINING and value not in (None, _PLAIN.get(key)):
            raise InputError(
                f"its config.json sets {key} to {value!r}; only timm's plain ResNets can be built"
            )


def _normalised(tensors: Tensors, convolution: str, norm: str, stride: int) -> Stack:
    kernel = tensors.kernel(convolution)
    statistics = [
        tensors.take(f"{norm}.{part}") for part in ("weight", "bias", "running_mean", "running_var")
    ]
    return [
        (Conv(kernel.shape[3], len(kernel), stride, len(kernel) // 2, bias=False), Weights(kernel, None)),
        (BatchNorm(running=True), Normalisation(*statistics)),
    ]


def _block(tensors: Tensors, name: str, stride: int) -> Stack:
    count = 3 if f"{name}.conv3.weight" in tensors else 2
    body: Stack = []
    for number in range(1, count + 1):
        own_stride = stride if number == count - 1 else 1  # It is in the first 3x3 convolution.
        body += _normalised(tensors, f"{name}.conv{number}", f"{name}.bn{number}", own_stride)
        body += _RELU * (number < count)
    projects = stride > 1 or f"{name}.downsample.0.weight" in tensors
    shortcut = (
        _normalised(tensors, f"{name}.downsample.0", f"{name}.downsample.1", stride) if projects else []
    )
    return residual(body, shortcut) + _RELU


def build(config: Json, files: Files) -> Published:
    _check_arguments(config)
    tensors = Tensors("a plain ResNet", files.tensors())
    tensors.drop("num_batches_tracked")
    stem = _normalised(tensors, "conv1", "bn1", 2)
    body: Stack = [*stem, *_RELU, (MaxPool(3, 2, padding=1), ())]
    for stage in range(1, 5):
        number = 0
        while f"layer{stage}.{number}.conv1.weight" in tensors:
            body += _block(tensors, f"layer{stage}.{number}", 2 if stage > 1 and number == 0 else 1)
            number += 1
    given = config.get("pretrained_cfg") or config  # Older files have it at their top level.
    about = {key: given.get(key) or default for key, default in _IMAGENET.items()}
    shape = check_dim((*about["input_size"][1:], stem[0][1].kernel.shape[2]))
    return tensors.published(shape, about["mean"], about["std"], [*body, (GlobalAvgPool(), ())], "fc")
