"""Pixel arrays as people store them, brought to NHWC."""

import math
from typing import Any

import numpy as np

from simplenn_jax.base.errors import InputError, check_choice, check_int, notice, warn
from simplenn_jax.base.mapped import blocks
from simplenn_jax.data.limits import MAX_IMAGE_VALUES, MAX_INSTANCES, check_room

Dim = tuple[int, int, int]

_SAMPLED_ROWS, _LEAST_CHECKED_SIDE, _CLEAR_LEAD = 200, 8, 0.05


def check_dim(dim: Any) -> Dim:
    if not isinstance(dim, tuple | list) or len(dim) != 3:
        raise InputError(f"dim must be rows, columns and channels, not {dim!r}")
    for size in dim:
        check_int("each size in dim", size)
    if math.prod(dim) > MAX_IMAGE_VALUES:
        raise InputError(f"images of shape {tuple(dim)} are above the limit of {MAX_IMAGE_VALUES} values")
    return int(dim[0]), int(dim[1]), int(dim[2])


def square_dim(width: int) -> Dim | None:
    sides = {channels: math.isqrt(width // channels) for channels in (1, 3)}
    return next(((side, side, c) for c, side in sides.items() if side and side * side * c == width), None)


def _likeness(rows: Any, lag: int) -> float:
    """The correlation of each value with the one that is `lag` places further on."""
    pairs = rows[:, :-lag].ravel(), rows[:, lag:].ravel()
    return float(np.corrcoef(*pairs)[0, 1]) if min(map(np.std, pairs)) > 0 else 0.0


def _check_width(rows: Any, side: int) -> None:
    """Sparse rows may lack their last pixels, and be square by chance. A pixel is most like that below it."""
    sample = rows[:_SAMPLED_ROWS].toarray().astype(float)
    if side < _LEAST_CHECKED_SIDE or not np.isfinite(sample).all():
        return
    wider = max(range(side + 1, side + side // 2), key=lambda lag: _likeness(sample, lag))
    if _likeness(sample, wider) > max(_likeness(sample, side), 0) + _CLEAR_LEAD:
        raise InputError(
            f"its sparse rows reach {rows.shape[1]} values, but its images seem to be {wider} pixels wide; "
            "give the shape with --dim H W C"
        )


def _infer_dim(rows: Any) -> Dim:
    width = rows.shape[1]
    if (dim := square_dim(width)) is None:
        raise InputError(f"rows of {width} values are no square image; give the shape with --dim H W C")
    if not isinstance(rows, np.ndarray):
        _check_width(rows, dim[0])
    notice(f"rows of {width} values are read as {'x'.join(map(str, dim))} images; --dim sets another")
    return dim


def _from_rows(rows: Any, dim: Dim | None, pixel_order: str, narrow: str) -> np.ndarray:
    (count, width), sparse = rows.shape, not isinstance(rows, np.ndarray)
    height, across, channels = dim = check_dim(dim or _infer_dim(rows))
    size = math.prod(dim)
    if width > size or (width < size and narrow == "refuse" and not sparse):
        raise InputError(
            f"its rows have {width} values, but {height}x{across}x{channels} images have {size}; check --dim"
        )
    if width < size and narrow == "warn" and not sparse:
        warn(f"Z has {width} columns, but the images have {size} values; the rest are taken as zero")
    dtype = np.uint8 if _is_8_bit(rows.data if sparse else rows) else np.float32
    check_room((count, size), np.dtype(dtype).itemsize)
    images = np.empty((count, *dim), dtype)
    for part in blocks(images):
        block = np.pad(rows[part].toarray() if sparse else rows[part], [(0, 0), (0, size - width)])
        if pixel_order == "row":
            images[part] = block.reshape(-1, channels, height, across).transpose(0, 2, 3, 1)
        else:
            images[part] = block.reshape(-1, channels, across, height).transpose(0, 3, 2, 1)
    return images


def _channels_last(x: np.ndarray, dim: Dim | None) -> np.ndarray:
    views = [x[..., None]] if x.ndim == 3 else [x, x.transpose(0, 2, 3, 1)]
    if dim is not None:
        views = [view for view in views if view.shape[1:] == dim][:1]
        if not views:
            raise InputError(f"its images have shape {x.shape[1:]}, but {dim} is needed")
    elif x.ndim == 4:
        views = [view for view in views if view.shape[3] <= 4] or [x][: x.shape[1] == x.shape[2]]
        if len(views) != 1:
            raise InputError(f"an array of shape {x.shape} may be NHWC or NCHW; say which with --dim H W C")
    if x.ndim == 4 and views[0] is not x:
        notice(f"the array of shape {x.shape} is read as NCHW")
    check_dim(views[0].shape[1:])
    return views[0]


def _is_8_bit(x: np.ndarray) -> bool:
    parts = (x[part] for part in blocks(x))
    return x.dtype == np.uint8 or all(((a >= 0) & (a <= 255) & (a == np.round(a))).all() for a in parts)


def clean_images(
    x: Any, dim: Dim | None = None, pixel_order: str = "row", narrow: str = "refuse"
) -> np.ndarray:
    """NHWC images: uint8 where that loses nothing, and else float32, whatever the source.

    `narrow` is what to do with dense rows that are too short: "refuse", "warn" or "fill".
    """
    check_choice("pixel_order", pixel_order, ("row", "column"))
    x = x.tocsr() if hasattr(x, "tocsr") else np.asarray(x)
    dim = None if dim is None else check_dim(dim)
    if x.dtype.kind not in "biuf" or not 2 <= x.ndim <= 4:
        raise InputError(f"images must be numbers with 2 to 4 axes, not {x.dtype} of shape {x.shape}")
    if not 0 < x.shape[0] <= MAX_INSTANCES:
        raise InputError(f"it has {x.shape[0]} images; there must be from 1 to {MAX_INSTANCES}")
    with np.errstate(over="ignore"):  # What overflows float32 is refused below.
        if x.ndim == 2:
            images = _from_rows(x, dim, pixel_order, narrow)
        else:
            x = _channels_last(x, dim)
            images = np.ascontiguousarray(x, np.uint8 if _is_8_bit(x) else np.float32)
    for part in blocks(images) if images.dtype != np.uint8 else ():
        finite = np.isfinite(images[part]).all((1, 2, 3))
        if not finite.all():
            number = part.start + int(finite.argmin())
            raise InputError(f"instance {number} (from 0) has a NaN or infinite pixel; mend or remove it")
    return images
