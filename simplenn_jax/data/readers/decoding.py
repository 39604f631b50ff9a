"""One image file: what its header says, and its pixels in a given shape."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, features

from simplenn_jax.base.errors import InputError
from simplenn_jax.data.images import Dim
from simplenn_jax.data.limits import MAX_PHOTO_PIXELS
from simplenn_jax.data.readers.raw import refuse_pointer
from simplenn_jax.data.resizing import Size, fitted, resized_image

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
# What makes an image upright, by its EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow keeps only the high bytes of 16-bit colour. Told the other byte order, it gives the low ones.
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class Header(NamedTuple):
    size: Size  # Upright.
    channels: int
    depth: int  # The value of white: 255 or 65535; or 0 where the numbers have no fixed range.
    has_pages: bool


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
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise InputError(f"cannot read the image {file.parent.name}/{file.name}: {error}") from error


def _raw_mode(image: Any) -> str:
    """How the file lays out a pixel, such as RGB;16B. It is known only until the pixels are decoded."""
    arguments = image.tile[0][3] if image.tile else None
    mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return mode if isinstance(mode, str) else ""


def _has_deep_colour(image: Image.Image) -> bool:
    return image.mode in ("RGB", "RGBA") and _raw_mode(image)[-4:] in (";16B", ";16L", ";16N")


def _depth(image: Image.Image) -> int:
    deep = image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF")
    return 65535 if deep or _has_deep_colour(image) else 0 if image.mode in ("I", "F") else 255


def _orientation(image: Image.Image) -> Any:
    """A PNG's own method would decode the pixels. Pillow turns a TIFF upright by itself."""
    return None if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation)


def header_of(file: Path) -> Header:
    with _opened(file) as image:
        palette = image.getpalette() if image.mode == "P" else None
        grey = palette[::3] == palette[1::3] == palette[2::3] if palette else image.mode[0] in "1LIF"
        grey = (grey and image.mode != "LAB") or _raw_mode(image) == "LA;16B"
        size = image.size if _orientation(image) in (5, 6, 7, 8) else (image.height, image.width)
        depth = _depth(image)
        # A camera's JPEG may hold previews, which are no pages.
        has_pages = image.format != "MPO" and getattr(image, "is_animated", False)
        return Header(size, 1 if grey else 3, depth, has_pages)


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's own function for this also writes the tags anew, and fails on one of a wrong type."""
    image.load()
    turn = _TURNS.get(_orientation(image))
    return image if turn is None else image.transpose(turn)


def _deep_colour(file: Path, mode: str) -> np.ndarray:
    """The pixels of a file whose raw `mode` has 16 bits a channel, on white."""

    def unpacked(mode: str) -> np.ndarray:
        image: Any
        with Image.open(file, formats=_FORMATS) as image:
            for place, tile in enumerate(image.tile):
                arguments = (mode, *tile[3][1:]) if isinstance(tile[3], tuple) else mode
                image.tile[place] = tile._replace(args=arguments)
            return np.asarray(_upright(image), np.float32)

    if mode == "LA;16B":  # Its four bytes are as many as a pixel of RGBA has.
        both = unpacked("RGBA")
        values = 256 * both[..., 0::2] + both[..., 1::2]
    else:
        values = 256 * unpacked(mode) + unpacked(mode[:-1] + _OTHER_ORDER[mode[-1]])
    if values.shape[-1] == 3:
        return values
    opacity = values[..., -1:] / 65535
    return values[..., :-1] * opacity + 65535 * (1 - opacity)


def _on_a_background(image: Image.Image) -> Image.Image:
    image = image.convert("RGBA")
    if (alpha := image.getchannel("A")).getextrema()[0] == 255:
        return image
    ink = np.average(np.asarray(image.convert("L")), weights=np.asarray(alpha)) if alpha.getbbox() else 0
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if ink > _LIGHT else "white"), image)


def pixels_of(file: Path, shape: Dim, depth: int, crop: bool) -> np.ndarray:
    """Upright, brought to `shape`, and with white at `depth`."""
    with _opened(file) as image:
        own = _depth(image)
        side = 2 * max(shape[:2])
        image.draft(None, (side, side))  # A large JPEG then decodes at a fraction of its size.
        if _has_deep_colour(image):
            pixels = resized_image(_deep_colour(file, _raw_mode(image)), shape, crop)
        elif own == 255:
            shown = _upright(image)
            shown = _on_a_background(shown) if shown.has_transparency_data else shown
            mode = "RGB" if shape[2] == 3 else "L"
            shown = shown if shown.mode == mode else shown.convert(mode)
            pixels = np.atleast_3d(np.asarray(fitted(shown, shape[:2], crop)))
        else:
            pixels = resized_image(np.asarray(_upright(image), np.float32)[..., None], shape, crop)
    if own == depth or not own or not depth:
        return pixels
    return (pixels * np.float32(depth / own)).round()
