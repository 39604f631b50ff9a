"""Random flips and shifts of training images."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.base.errors import InputError, check_int


@dataclasses.dataclass(frozen=True)
class Augment:
    """Mirrors half the images if `flip`, and moves each by up to `shift` pixels.

    The gap is filled with zeros, or if `reflect` with the image's reflection.
    """

    flip: bool = False
    shift: int = 0
    reflect: bool = False

    def __post_init__(self) -> None:
        check_int("shift", self.shift, least=0)

    def __call__(self, key: Array, image: Array) -> Array:
        if image.ndim != 3 or self.shift >= min(image.shape[:2]):
            raise InputError(f"cannot flip or shift by {self.shift} an image of shape {image.shape}")
        flip_key, shift_key = jax.random.split(key)
        if self.flip:
            image = jnp.where(jax.random.uniform(flip_key, (), jnp.float32) < 0.5, image[:, ::-1], image)
        if self.shift:
            padded = jnp.pad(
                image, [(self.shift,) * 2] * 2 + [(0, 0)], "reflect" if self.reflect else "constant"
            )
            down, across = jax.random.randint(shift_key, (2,), 0, 2 * self.shift + 1, jnp.int32)
            image = lax.dynamic_slice(padded, (down, across, jnp.int32(0)), image.shape)
        return image
