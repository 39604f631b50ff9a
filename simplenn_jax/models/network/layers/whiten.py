"""A first convolution whose filters are fitted to the images, and then held."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from threadpoolctl import threadpool_limits

from simplenn_jax.base.errors import InputError, check_int
from simplenn_jax.base.trees import Shape
from simplenn_jax.models.network.layer import Held, Layer, Pass, Weights
from simplenn_jax.models.network.layers.conv import Conv

_PATCHES, _ROUNDS = 20_000, 10
# Directions with less than this share of the mean variance hold mostly noise, and are not amplified further.
_FLOOR = 0.005


def whitening_filters(patches: np.ndarray, count: int) -> np.ndarray:
    """(width, count) filters: the main directions of the whitened rows of `patches`, by spherical k-means."""
    variances, directions = np.linalg.eigh((patches.T @ patches).astype(float) / len(patches))
    floor = _FLOOR * variances.mean() or 1.0
    whitening = (directions / np.sqrt(np.maximum(variances, 0) + floor)).astype(patches.dtype)
    white = patches @ whitening
    # RandomState, because NumPy promises that its stream never changes.
    centres = (
        whitening.T
        @ np.random.RandomState(0).normal(size=(len(whitening), count))
        * np.sqrt(variances.clip(0) + floor)[:, None]
    )
    for _ in range(_ROUNDS):
        centres = (centres / np.linalg.norm(centres, axis=0)).astype(patches.dtype)
        matches = white @ centres
        centres = centres + white.T @ (matches * (np.abs(matches) == np.abs(matches).max(1, keepdims=True)))
    return whitening @ (centres / np.linalg.norm(centres, axis=0))


@dataclasses.dataclass(frozen=True)
class Whiten(Layer, kind="whiten"):
    """A convolution onto plus and minus `channels` / 2 directions of the whitened patches. It is not trained.

    Its filters are random until `init_params` is given images. `train` gives it the training images.
    """

    channels: int
    size: int = 3
    stride: int = 1
    padding: int = 0

    def __post_init__(self) -> None:
        check_int("channels", self._convolution.channels, least=2)
        if self.channels % 2:
            raise InputError(
                f"channels must be even, because each filter has both signs, not {self.channels}"
            )

    @property
    def _convolution(self) -> Conv:
        return Conv(self.channels, self.size, self.stride, self.padding, bias=False)

    def output_shape(self, shape: Shape) -> Shape:
        return self._convolution.output_shape(shape)

    def flops(self, shape: Shape) -> int:
        return self._convolution.flops(shape)

    def init(self, key: Array, shape: Shape, dtype: Any) -> Weights:
        return self._convolution.init(key, shape, dtype)

    def fitted(self, params: Weights, x: np.ndarray) -> Weights:
        x = np.pad(x, [(0, 0), (self.padding,) * 2, (self.padding,) * 2, (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(x, (self.size, self.size), (1, 2))
        places = np.random.RandomState(0).randint(windows.shape[:3], size=(_PATCHES, 3))
        patches = windows[*places.T].transpose(0, 2, 3, 1).reshape(_PATCHES, -1)
        with threadpool_limits(1, "blas"):  # The rounding depends on the number of threads.
            filters = whitening_filters(patches, self.channels // 2)
        kernel = np.concatenate([filters, -filters], 1).reshape(params.kernel.shape)
        return Weights(jnp.asarray(kernel, params.kernel.dtype), None)

    def fused(self, following: Sequence[Layer]) -> tuple[Layer, ...]:
        if type(self) is not Whiten:
            return (self,)
        return Held(self._convolution).fused(following)

    def apply(self, params: Weights, x: Array, run: Pass) -> Array:
        return Held(self._convolution).apply(params, x, run)
