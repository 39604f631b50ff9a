"""Random flips and shifts of training images."""

import dataclasses
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.base.errors import InputError, check_int
from simplenn_jax.base.instances import is_array, shapes_text
from simplenn_jax.base.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Augment:
    """Mirrors half the images if `flip`, and moves each by up to `shift` pixels.

    The gap is filled with zeros, or if `reflect` with the image's reflection. If `alternate`, a solver
    that walks through epochs mirrors each image in every other one, so that it sees both sides soonest.
    Labels of pixels move with their image, and those in a gap of zeros are ignored.
    """

    flip: bool = False
    shift: int = 0
    reflect: bool = False
    alternate: bool = False

    def __post_init__(self) -> None:
        check_int("shift", self.shift, least=0)

    def __call__(self, key: Array, image: Array, turn: Array | None = None) -> Array:
        """`turn` rises by 1 each time that the image is seen."""
        if not is_array(image) or image.ndim != 3 or self.shift >= min(image.shape[:2]):
            raise InputError(f"cannot flip or shift by {self.shift} an image of shape {shapes_text(image)}")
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


def takes_targets(augment: Callable[..., PyTree]) -> bool:
    """Whether it is `(key, x, y) -> (x, y)`, and not `(key, x) -> x`."""
    try:
        inspect.signature(augment).bind("key", "x")
    except TypeError:
        return True
    return False


def is_label_map(y: PyTree, x: PyTree) -> bool:
    """Whether the batch `y` has a class index for each pixel of the images `x`."""
    has_indices = is_array(y) and jnp.issubdtype(y.dtype, jnp.integer)
    return has_indices and is_array(x) and y.ndim == 3 and y.shape == x.shape[:3]


def augmented(
    augment: Callable[..., PyTree], keys: Array, x: PyTree, y: PyTree, rows: Array, epoch: Array | None
) -> tuple[PyTree, PyTree]:
    """Each instance under `augment`. `rows` are their places."""
    if not isinstance(augment, Augment):
        return jax.vmap(augment)(keys, x, y) if takes_targets(augment) else (jax.vmap(augment)(keys, x), y)
    # The side that an image shows first is a hash of its place, because classes may take turns.
    first = (rows.astype(jnp.uint32) * jnp.uint32(0x9E3779B1)) >> 31
    turns = None if epoch is None else epoch + first.astype(epoch.dtype)
    if is_label_map(y, x):
        y = jax.vmap(augment)(keys, y[..., None].astype(jnp.int32) + 1, turns)[..., 0] - 1
    return jax.vmap(augment)(keys, x, turns), y
