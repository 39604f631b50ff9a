"""Random flips and shifts of training images."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.base.errors import InputError, check_int


@dataclasses.dataclass(frozen=True)
class Augment:
    """Mirrors half the images if `flip`, and moves each by up to `shift` pixels.

    The gap is filled with zeros, or if `reflect` with the image's reflection. If `alternate`, a solver
    that walks through epochs mirrors each image in every other one, so that it sees both sides soonest.
    """

    flip: bool = False
    shift: int = 0
    reflect: bool = False
    alternate: bool = False

    def __post_init__(self) -> None:
        check_int("shift", self.shift, least=0)

    def __call__(self, key: Array, image: Array, turn: Array | None = None) -> Array:
        """`turn` rises by 1 each time that the image is seen."""
        if image.ndim != 3 or self.shift >= min(image.shape[:2]):
            raise InputError(f"cannot flip or shift by {self.shift} an image of shape {image.shape}")
        flip_key, shift_key = jax.random.split(key)
        if self.flip:
            drawn = jax.random.uniform(flip_key, (), jnp.float32) < 0.5
            mirrored = turn % 2 == 1 if self.alternate and turn is not None else drawn
            image = jnp.where(mirrored, image[:, ::-1], image)
        if self.shift:
            padded = jnp.pad(
                image, [(self.shift,) * 2] * 2 + [(0, 0)], "reflect" if self.reflect else "constant"
            )
            down, across = jax.random.randint(shift_key, (2,), 0, 2 * self.shift + 1, jnp.int32)
            image = lax.dynamic_slice(padded, (down, across, jnp.int32(0)), image.shape)
        return image


def augmented(
    augment: Callable[..., Array], keys: Array, x: Array, rows: Array, epoch: Array | None
) -> Array:
    """Each instance of `x` under `augment`, which may be any `(key, x) -> x`. `rows` are their places."""
    if epoch is None or not isinstance(augment, Augment):
        return jax.vmap(augment)(keys, x)
    # The side that an image shows first is a hash of its place, because classes may take turns.
    first = (rows.astype(jnp.uint32) * jnp.uint32(0x9E3779B1)) >> 31
    return jax.vmap(augment)(keys, x, epoch + first.astype(epoch.dtype))
