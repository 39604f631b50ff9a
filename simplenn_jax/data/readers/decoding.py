"""One image file: what its header says, and its pixels in a given shape."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, features

from simplenn_jax.base.errors import InputError
from simplenn_jax.data.images import Dim
from simplenn_jax.data.limits import MAX_PHOTO_PIXELS
from simplenn_jax.data.readers.raw import refuse_pointer
from simplenn_jax.data.resizing import Size, covering, resized_image

SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp"}
_FORMATS = (
    "JPEG",
    "PNG",
    "BMP",
    "GIF",
    "PPM",
    "TIFF",
    "WEBP",
    *(["AVIF"] * ("avif" in features.get_supported_modules())),
)
# Ink that is lighter than this would not show on white.
_LIGHT = 224


class Header(NamedTuple):
    size: Size  # Upright.
    channels: int
    depth: int  # The value of white: 255 or 65535; or 0 where the numbers have no fixed range.


def is_picture(file: Path) -> bool:
    """By its suffix, so that a damaged one is named; or else by its content."""
    if file.suffix.lower() in SUFFIXES or not file.is_file():
        return file.suffix.lower() in SUFFIXES
    try:
        with Image.open(file, formats=_FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        try:
            image = Image.open(file, formats=_FORMATS)
        except Image.UnidentifiedImageError:
            refuse_pointer(file)
            raise InputError("it is empty, or no image of a format that we read") from None
        with image:
            if image.width * image.height > MAX_PHOTO_PIXELS:
                raise InputError(
                    f"it has {image.height}x{image.width} pixels, above the limit of {MAX_PHOTO_PIXELS}"
                )
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {file.parent.name}/{file.name}: {error}") from error


def _depth(image: Image.Image) -> int:
    deep = image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF")
    return 65535 if deep else 0 if image.mode in ("I", "F") else 255


def header_of(file: Path) -> Header:
    with _opened(file) as image:
        palette = image.getpalette() if image.mode == "P" else None
        grey = palette[::3] == palette[1::3] == palette[2::3] if palette else image.mode[0] in "1LIF"
        # A PNG's own method would decode the pixels. A TIFF's size is upright already.
        turned = (
            Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            and image.format != "TIFF"
        )
        size = (image.width, image.height) if turned else (image.height, image.width)
        return Header(size, 1 if grey and image.mode != "LAB" else 3, _depth(image))


def _on_a_background(image: Image.Image) -> Image.Image:
    image = image.convert("RGBA")
    if (alpha := image.getchannel("A")).getextrema()[0] == 255:
        return image
    ink = np.average(np.asarray(image.convert("L")), weights=np.asarray(alpha)) if alpha.getbbox() else 0
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if ink > _LIGHT else "white"), image)


def pixels_of(file: Path, shape: Dim, depth: int) -> np.ndarray:
    """Upright, covering `shape`, and with white at `depth`."""
    with _opened(file) as image:
        own = _depth(image)
        image.draft(
            None, (side := 2 * max(shape[:2]), side)
        )  # A large JPEG then decodes at a fraction of its size.
        ImageOps.exif_transpose(image, in_place=True)
        if own == 255:
            shown = _on_a_background(image) if image.has_transparency_data else image
            mode = "RGB" if shape[2] == 3 else "L"
            pixels = np.atleast_3d(
                np.asarray(covering(shown if shown.mode == mode else shown.convert(mode), shape[:2]))
            )
        else:
            pixels = resized_image(np.asarray(image, np.float32)[..., None], shape)
    if own == depth or not own or not depth:
        return pixels
    return (pixels * np.float32(depth / own)).round()
