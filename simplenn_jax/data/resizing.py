"""Bringing images to another size and number of channels."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from simplenn_jax.base.errors import InputError, check_int, notice
from simplenn_jax.base.mapped import blocks, collected
from simplenn_jax.data.images import Dim, check_dim

Size = tuple[int, int]
# From each image's rows and columns, the size to bring them to; None leaves them as they are.
SizeRule = Callable[[Sequence[Size]], Size | None]

_CHOSEN_SIDE, _LARGEST_KEPT = 64, 256
_DETAIL_SAMPLE, _LOST_VARIANCE = 32, 0.01
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def check_size(size: Any) -> Size:
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise InputError(f"resize must be rows and columns, such as (64, 64), not {size!r}")
    for side in size:
        check_int("each size in resize", side)
    return check_dim((*size, 1))[:2]


def small_size(sizes: Sequence[Size]) -> Size | None:
    """The rule for a network that is trained from nothing: the typical shape, at most 64 pixels across."""
    rows, columns = (statistics.median_low(sides) for sides in zip(*sizes, strict=True))
    if len(set(sizes)) == 1 and min(rows, columns) <= _LARGEST_KEPT:
        return None
    factor = min(_CHOSEN_SIDE / min(rows, columns), 1)
    size = round(rows * factor), round(columns * factor)
    cause = "large" if len(set(sizes)) == 1 else f"of {len(set(sizes))} sizes"
    notice(f"the images are {cause}, and are brought to {size[0]}x{size[1]}; --resize H W sets another size")
    return size


def detail_side(images: np.ndarray, sides: Sequence[int]) -> int | None:
    """The first of `sides` at which NHWC images keep their detail, as enlarged or blurred ones do."""
    sample = images[np.unique(np.linspace(0, len(images) - 1, _DETAIL_SAMPLE).astype(int))]
    planes = [Image.fromarray(plane) for plane in sample.mean(-1, dtype=np.float32)]
    own, lanczos = min(images.shape[1:3]), Image.Resampling.LANCZOS

    def keeps(plane: Image.Image, side: int) -> bool:
        small = plane.resize((plane.width * side // own, plane.height * side // own), lanczos)
        lost = np.asarray(plane) - np.asarray(small.resize(plane.size, lanczos))
        return bool(lost.var() <= _LOST_VARIANCE * np.asarray(plane).var())

    return next((side for side in sides if side < own and all(keeps(p, side) for p in planes)), None)


def fitted(image: Image.Image, size: Size, crop: bool) -> Image.Image:
    """Stretched to `size`; or if `crop`, scaled to cover it, with its centre cut out."""
    rows, columns = size
    if image.size == (columns, rows):
        return image
    return (ImageOps.fit if crop else Image.Image.resize)(image, (columns, rows), Image.Resampling.BICUBIC)


def with_channels(images: np.ndarray, channels: int) -> np.ndarray:
    if images.shape[-1] == channels:
        return images
    if {images.shape[-1], channels} != {1, 3}:
        raise InputError(f"images of {images.shape[-1]} channels cannot be brought to {channels}")
    if channels == 3:
        return np.repeat(images, 3, -1)
    grey = (images @ _LUMA)[..., None]
    return (grey.round() if images.dtype == np.uint8 else grey).astype(images.dtype)


def resized_image(pixels: np.ndarray, shape: Dim, crop: bool) -> np.ndarray:
    planes = [fitted(Image.fromarray(plane), shape[:2], crop) for plane in pixels.transpose(2, 0, 1)]
    image = np.stack([np.asarray(plane) for plane in planes], -1)
    # Cubic interpolation overshoots at edges, which only 8-bit images clip by themselves.
    return with_channels(
        image if image.dtype == np.uint8 else image.clip(pixels.min(), pixels.max()), shape[2]
    )


def resized(images: np.ndarray, shape: Dim, crop: bool) -> np.ndarray:
    """Cleaned NHWC images, brought to `shape`."""
    if images.shape[1:] == check_dim(shape):
        return images
    parts = (resized_image(image, shape, crop)[None] for part in blocks(images) for image in images[part])
    return collected((len(images), *shape), images.dtype, parts)
