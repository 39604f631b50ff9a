"""Folders of images as format version 1 read them, so that its runs resume on the data that they had."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from simplenn_jax.base.errors import InputError
from simplenn_jax.data.images import check_dim
from simplenn_jax.data.limits import check_room
from simplenn_jax.data.readers.raw import Choices, Raw

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp"}
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")


def _natural(path: Path) -> list[str | int]:
    """Sorts 2.png before 10.png."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path.as_posix()))]


def _visible(path: Path) -> bool:
    return not any(part.startswith((".", "__MACOSX")) for part in path.parts)


def picture_files(path: Path) -> list[Path]:
    """In the order of their names where those are unique, and else class by class."""
    if path.is_file():
        return [path]
    found = (file for file in path.rglob("*") if file.suffix.lower() in SUFFIXES)
    files = sorted((file for file in found if _visible(file.relative_to(path))), key=_natural)
    if len({file.name for file in files}) == len(files):
        files.sort(key=lambda file: _natural(Path(file.name)))
    return files


def _pixels(file: Path) -> np.ndarray:
    try:
        with Image.open(file, formats=_FORMATS) as image:
            check_dim((image.height, image.width, 1))
            upright = ImageOps.exif_transpose(image)
            if upright.mode[0] not in "IF":  # Those are deeper than 8 bits, and stay so.
                upright = upright.convert("L" if upright.mode in ("1", "L", "LA") else "RGB")
            return np.atleast_3d(np.asarray(upright))
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {file.parent.name}/{file.name}: {error}") from error


def _stack(files: list[Path]) -> np.ndarray:
    images: Any = _pixels(files[0])[None][:0]
    for number, file in enumerate(files):
        pixels = _pixels(file)
        if pixels.shape[:2] != images.shape[1:3]:
            raise InputError(
                f"{file.parent.name}/{file.name} is {pixels.shape[0]}x{pixels.shape[1]}, but {files[0].name} "
                f"is {images.shape[1]}x{images.shape[2]}; bring the images to one size"
            )
        shape = (len(files), *images.shape[1:3], max(pixels.shape[2], images.shape[3]))
        dtype = np.result_type(images, pixels)
        if (shape, dtype) != (images.shape, images.dtype):  # The first image, or the first in colour.
            check_room(shape, dtype.itemsize)
            earlier, images = images[:number], np.empty(shape, dtype)
            images[:number] = earlier
        images[number] = pixels
    return images


def read(path: Path, choices: Choices) -> Raw:
    if (path / "train").is_dir() and any(child.is_dir() for child in (path / "train").iterdir()):
        test = read(path / "test", choices) if (path / "test").is_dir() else None
        return read(path / "train", choices)._replace(test=test)
    files = picture_files(path)
    if not files:
        raise InputError("it holds no images, and no IDX, CIFAR or .npy files")
    loose = [file for file in files if path in (file, file.parent)]
    if len(loose) == len(files) and not choices.labelled:
        return Raw(_stack(files), None)
    if loose:
        raise InputError(f"{loose[0].name} has no class; put each image in a folder named after its class")
    names = [file.relative_to(path).parts[0] for file in files]
    numbered = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in set(names))
    return Raw(_stack(files), np.array(names, np.int64 if numbered else str))
