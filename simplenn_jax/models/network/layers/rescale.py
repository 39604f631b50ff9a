"""A fixed factor per channel."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from simplenn_jax.base.errors import InputError, check_real
from simplenn_jax.models.network.layer import Layer, Pass, PyTree, Shape


@dataclasses.dataclass(frozen=True)
class Rescale(Layer, kind="rescale"):
    """Multiplies each channel by its factor, as a pretrained network's preprocessing asks."""

    homogeneous = True

    factors: tuple[float, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.factors, tuple | list):
            raise InputError(f"factors must be a list with one number per channel, not {self.factors!r}")
        for factor in self.factors:
            check_real("each factor", factor, "(0, inf)")
        object.__setattr__(self, "factors", tuple(map(float, self.factors)))

    def output_shape(self, shape: Shape) -> Shape:
        if shape[-1] != len(self.factors):
            raise InputError(f"it has {len(self.factors)} factors for {shape[-1]} channels")
        return shape

    def apply(self, params: PyTree, x: Array, run: Pass) -> Array:
        return x * jnp.broadcast_to(np.asarray(self.factors, x.dtype), x.shape)
