"""The named networks: simpleNN's, and the Swift family."""

from simplenn_jax.base.errors import check_choice
from simplenn_jax.models.network.layer import Layer, Shape
from simplenn_jax.models.network.layers.activations import Relu
from simplenn_jax.models.network.layers.conv import Conv
from simplenn_jax.models.network.layers.dense import Dense
from simplenn_jax.models.network.layers.pooling import MaxPool
from simplenn_jax.models.network.network import Network
from simplenn_jax.models.network.swift import SIZES, swift


def _vgg(*depths: int) -> list[list[int]]:
    return [[width] * depth for width, depth in zip((64, 128, 256, 512, 512), depths, strict=True)]


# The first filter's size; the channels of the convolutions before each pool; the hidden dense layers.
_CLASSIC: dict[str, tuple[int, list[list[int]], list[int]]] = {
    "CNN_4layers": (5, [[32], [64], [64]], []),
    "CNN_7layers": (5, [[32, 32], [64, 64], [64, 128]], []),
    "VGG11": (3, _vgg(1, 1, 2, 2, 2), [4096, 4096]),
    "VGG13": (3, _vgg(2, 2, 2, 2, 2), [4096, 4096]),
    "VGG16": (3, _vgg(2, 2, 3, 3, 3), [4096, 4096]),
    "VGG19": (3, _vgg(2, 2, 4, 4, 4), [4096, 4096]),
}
PRESETS = (*_CLASSIC, *SIZES)


def preset(name: str, input_shape: Shape, classes: int = 10) -> Network:
    """CNN_4layers, CNN_7layers, VGG11, VGG13, VGG16, VGG19, or Swift0 to Swift6."""
    check_choice("network", name, PRESETS)
    if name in SIZES:
        return swift(name, Network(input_shape, (Dense(classes),)).input_shape, classes)
    first, blocks, hidden = _CLASSIC[name]
    layers: list[Layer] = []
    for block in blocks:
        for channels in block:
            size = 3 if layers else first
            layers += [Conv(channels, size, padding=size // 2), Relu()]
        layers.append(MaxPool(2))
    for units in hidden:
        layers += [Dense(units), Relu()]
    return Network(input_shape, (*layers, Dense(classes)))
