"""The Swift presets: a whitening stem, convolutions with batch normalisation, and a mean over the image.

The small ones pool at once, and so see more images in a short run. The larger ones first work on the full
map, and learn more from each image.
"""

from typing import NamedTuple

from simplenn_jax.base.trees import Shape
from simplenn_jax.models.network.layer import Layer
from simplenn_jax.models.network.layers.activations import Gelu, Relu
from simplenn_jax.models.network.layers.batchnorm import BatchNorm
from simplenn_jax.models.network.layers.conv import Conv
from simplenn_jax.models.network.layers.dense import Dense
from simplenn_jax.models.network.layers.pooling import AvgPool, GlobalAvgPool, MaxPool
from simplenn_jax.models.network.layers.residual import Residual
from simplenn_jax.models.network.layers.whiten import Whiten
from simplenn_jax.models.network.network import Network


class Size(NamedTuple):
    stem: int  # The whitening layer's channels.
    # The channels of each convolution. A max-pool follows each stage but the last.
    stages: tuple[tuple[int, ...], ...]
    side: int  # Larger images are averaged down until their shorter side is below this.


SIZES = {
    "Swift0": Size(16, ((), (16,), (32,), (64,)), 48),
    "Swift1": Size(32, ((), (32,), (64,), (64,)), 48),
    "Swift2": Size(32, ((), (32,), (64, 64), (96,)), 48),
    "Swift3": Size(32, ((), (48,), (96, 96), (192,)), 48),
    "Swift4": Size(32, ((32,), (32, 64), (64, 128), (128,)), 64),
    "Swift5": Size(32, ((64,), (64, 128), (128, 192), (192,)), 96),
    "Swift6": Size(48, ((64,), (64, 64, 64, 256), (256, 256, 256, 256), (256, 256, 512)), 256),
}
_SMALLEST_MAP, _WIDEST_HEAD = 3, 512


def _block(channels: int, pooled: bool = False) -> list[Layer]:
    convolution = Conv(channels, 3, padding=1, bias=False, identity=True)
    return [convolution, *[MaxPool(2)] * pooled, BatchNorm(scale=False), Gelu()]


def swift(name: str, shape: Shape, classes: int) -> Network:
    stem, stages, side_limit = SIZES[name]
    shrink = min(2 * min(shape[:2]) // side_limit, 32) if min(shape[:2]) >= side_limit else 1
    halvings = (min(shape[:2]) // shrink // _SMALLEST_MAP).bit_length() - 1
    # Large images get further narrow stages in front, and small ones leave out the first pools.
    stages = [*[()] * (halvings >= len(stages)), *[(stem,)] * (halvings - len(stages)), *stages]
    stages = [stage or (stem,) * bool(place) for place, stage in enumerate(stages)]
    stages[-1] = (*stages[-1][:-1], max(stages[-1][-1], min(32 * -(-classes // 24), _WIDEST_HEAD)))
    layers: list[Layer] = [*[AvgPool(shrink)] * (shrink > 1), Whiten(stem, 3, padding=1), Relu()]
    for place, stage in enumerate(stages):
        pooled = 0 < len(stages) - 1 - place <= halvings
        if len(stage) > 2 and stage[0] == stage[1] == stage[2]:
            layers += [*_block(stage[0]), Residual((*_block(stage[0]), *_block(stage[0])))]
            stage = stage[3:]
        for number, channels in enumerate(stage, 1):
            layers += _block(channels, pooled and number == len(stage))
        layers += [MaxPool(2)] * (pooled and not stage)
    # Elsewhere the next normalisation would undo most of a scale. Here it sets how sure the outputs are.
    layers[-2] = BatchNorm()
    return Network(shape, (*layers, GlobalAvgPool(), Dense(classes)))
