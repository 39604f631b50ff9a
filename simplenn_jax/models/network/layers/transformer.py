"""The layers of a vision transformer. Its tokens are an image of one column, for 1x1 convolutions."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simplenn_jax.base.errors import InputError, check_int, check_switch
from simplenn_jax.base.trees import PyTree, Shape
from simplenn_jax.kernels.attention import attention
from simplenn_jax.models.network.layer import Layer, Pass, image_shape
from simplenn_jax.models.network.layers.conv import Conv


@dataclasses.dataclass(frozen=True)
class Patches(Conv, kind="patches"):
    """A convolution that leaves no pixel out."""

    def output_shape(self, shape: Shape) -> Shape:
        if any(side % self.stride for side in image_shape(shape)[:2]):
            near = " ".join(str(max(round(side / self.stride), 1) * self.stride) for side in shape[:2])
            raise InputError(
                f"patches of {self.stride} pixels do not divide images of {shape[0]}x{shape[1]}; "
                f"choose a size such as --resize {near}"
            )
        return super().output_shape(shape)


def _cubic_interpolation(old: int, new: int) -> np.ndarray:
    """The matrix (new, old) of Keys's kernel with a = -3/4 between pixels' centres, as PyTorch has it."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - centres[:, None])
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    matrix = np.zeros((new, old))
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1).astype(int)), weights)
    return matrix


class Embeddings(NamedTuple):
    first: Any  # The class token, with its position.
    positions: Any  # (rows, columns, channels)


@dataclasses.dataclass(frozen=True)
class Tokens(Layer, kind="tokens"):
    """A class token, and then each pixel plus its position. Those are interpolated from a square `grid`."""

    grid: int

    def __post_init__(self) -> None:
        check_int("grid", self.grid)

    def output_shape(self, shape: Shape) -> Shape:
        rows, columns, channels = image_shape(shape)
        return 1 + rows * columns, 1, channels

    def init(self, key: Array, shape: Shape, dtype: Any) -> Embeddings:
        positions = 0.02 * jax.random.normal(key, (self.grid, self.grid, shape[-1]), dtype)
        return Embeddings(jnp.zeros(shape[-1], dtype), positions)

    def prepare(self, params: Embeddings, shape: Shape) -> Embeddings:
        first, positions = params
        down, across = (_cubic_interpolation(self.grid, side).astype(first.dtype) for side in shape[:2])
        return Embeddings(first, jnp.einsum("ri,cj,ijk->rck", down, across, positions, precision="highest"))

    def apply(self, params: Embeddings, x: Array, run: Pass) -> Array:
        count, rows, columns, channels = x.shape
        patches = (x + params.positions[None]).reshape(count, rows * columns, 1, channels)
        return jnp.concatenate([jnp.broadcast_to(params.first, (count, 1, 1, channels)), patches], 1)


@dataclasses.dataclass(frozen=True)
class Attention(Layer, kind="attention"):
    """Among all pixels. Their channels hold the queries, then the keys, and then the values."""

    heads: int

    def __post_init__(self) -> None:
        check_int("heads", self.heads)

    def output_shape(self, shape: Shape) -> Shape:
        rows, columns, channels = image_shape(shape)
        if channels % (3 * self.heads):
            raise InputError(f"its {channels} channels are not 3 times a multiple of its {self.heads} heads")
        return rows, columns, channels // 3

    def flops(self, shape: Shape) -> int:
        return 4 * (shape[0] * shape[1]) ** 2 * shape[2] // 3

    def apply(self, params: PyTree, x: Array, run: Pass) -> Array:
        count, rows, columns, channels = x.shape
        y = attention(x.reshape(count, rows * columns, 3, self.heads, channels // (3 * self.heads)))
        return y.reshape(count, rows, columns, channels // 3)


@dataclasses.dataclass(frozen=True)
class ClassToken(Layer, kind="classtoken"):
    """The first token; and if `with_mean`, beside it the mean of the others."""

    with_mean: bool = False

    def __post_init__(self) -> None:
        check_switch("with_mean", self.with_mean)

    def output_shape(self, shape: Shape) -> Shape:
        if image_shape(shape)[0] < 2 or shape[1] != 1:
            raise InputError(f"it needs the outputs of a tokens layer, but gets images of shape {shape}")
        return (shape[2] * (1 + self.with_mean),)

    def apply(self, params: PyTree, x: Array, run: Pass) -> Array:
        first = x[:, 0, 0]
        return jnp.concatenate([first, x[:, 1:, 0].mean(1)], 1) if self.with_mean else first
