"""Image files: one, a folder of them, or those that a table lists."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from simplenn_jax.base.errors import InputError, notice, warn
from simplenn_jax.base.machine import usable_cores
from simplenn_jax.base.mapped import collected
from simplenn_jax.data.images import Dim, check_dim
from simplenn_jax.data.limits import check_room
from simplenn_jax.data.readers import folders
from simplenn_jax.data.readers.decoding import Header, header_of, is_picture, pixels_of
from simplenn_jax.data.readers.folders import Place
from simplenn_jax.data.readers.layout import Part, parts_of
from simplenn_jax.data.readers.raw import Choices, Raw, with_parts
from simplenn_jax.data.store import decoded, refuse_all


def _layout(path: Path, choices: Choices) -> tuple[Path, dict[str, Part]]:
    """`path` is a folder, a table of its files, or one image."""
    if path.is_file() and is_picture(path):
        return path.parent, {"train": Part([(path.name,)], None)}
    root = path if path.is_dir() else path.parent
    contents = folders.contents_of(root)
    if not contents.images:
        raise InputError(_nothing(root, [*contents.tables, *contents.skipped]))
    return root, parts_of(root, contents, choices if path.is_dir() else choices._replace(table=str(path)))


def _nothing(root: Path, files: Sequence[Place]) -> str:
    if any(place[-1].startswith("data_batch") for place in files):
        return "it holds no .bin files; use CIFAR's binary version, as pickles are never loaded"
    named = f"; give one of its files, such as {'/'.join(files[0])}" if files else ""
    return f"it holds no images, and no IDX, CIFAR or .npy files{named}"


def _headers(root: Path, places: Sequence[Place], turned: bool) -> dict[Place, Header]:
    headers, failures = {}, []
    for place in places:
        try:
            header = header_of(root.joinpath(*place))
            headers[place] = header._replace(size=header.size[::-1]) if turned else header
        except InputError as error:
            failures.append(error)
    refuse_all(failures, "mend or remove what is damaged")
    if paged := [place for place, header in headers.items() if header.has_pages]:
        warn(
            f"{len(paged)} files have several pages or frames, such as {paged[0][-1]}; only the first is read"
        )
    return headers


def _shape(headers: Mapping[Place, Header], choices: Choices) -> tuple[Dim, bool]:
    """From the training images and what was asked for; and whether any image is resized."""
    sizes, wanted = [header.size for header in headers.values()], choices.like.shape or choices.dim
    size: Any = choices.resize(sizes) if callable(choices.resize) else choices.resize
    size = size or (choices.like.shape and choices.like.shape[:2])
    if size is None:
        first, *_ = headers
        if other := next((place for place in headers if headers[place].size != sizes[0]), None):
            (a, b), (c, d) = headers[other].size, sizes[0]
            raise InputError(
                f"{'/'.join(other[-2:])} is {a}x{b}, but {first[-1]} is {c}x{d}; bring the images to one "
                "size with --resize H W, or let `simplenn auto` choose it"
            )
        if choices.dim and choices.dim[:2] != sizes[0]:
            raise InputError(
                f"its images have size {sizes[0]}, but {choices.dim} is needed; add --resize H W"
            )
    channels = wanted[2] if wanted else max(header.channels for header in headers.values())
    if channels not in (1, 3):
        raise InputError(f"image files give 1 or 3 channels, but {channels} are needed")
    return check_dim((*(size or sizes[0]), channels)), size is not None and set(sizes) != {size}


def _depth(headers: Mapping[Place, Header], choices: Choices) -> int:
    depths = {header.depth: place for place, header in headers.items()}
    if 0 in depths and len(depths) > 1:
        raise InputError(
            f"{'/'.join(depths[0])} holds 32-bit numbers of unknown range; give all images one depth"
        )
    if len(depths) > 1:
        notice("some images have 16 bits and some 8, so each is scaled by its own depth")
    return min(depths) if choices.like.depth is None or 0 in depths else choices.like.depth


def _turned(file: Path, shape: Dim, depth: int, crop: bool) -> np.ndarray:
    return pixels_of(file, (shape[1], shape[0], shape[2]), depth, crop).swapaxes(0, 1)


def _dtype(depth: int) -> type:
    return np.uint8 if depth == 255 else np.float32


def _decoder(
    headers: Iterable[Header], shape: Dim, depth: int, choices: Choices
) -> Callable[[Path], np.ndarray]:
    largest = max(math.prod(header.size) for header in headers)
    check_room([largest], 4 * usable_cores(), "decoding its largest image")
    decode = _turned if choices.turns("files") else pixels_of
    return functools.partial(decode, shape=shape, depth=depth, crop=choices.crop)


def _read(path: Path, choices: Choices) -> Raw:
    root, layout = _layout(path, choices)
    main = "train" if "train" in layout else next(iter(layout))
    if layout[main].labels is None and choices.labelled:
        raise folders.no_class(layout[main].places[0])
    turned = choices.turns("files")
    headers = {name: _headers(root, part.places, turned) for name, part in layout.items()}
    shape, resizes = _shape(headers[main], choices)
    depth = _depth(headers[main], choices)
    decode = _decoder(
        [header for part in headers.values() for header in part.values()], shape, depth, choices
    )
    parts = {}
    for name, (places, labels, groups) in layout.items():
        files = [root.joinpath(*place) for place in places]
        x = decoded((str(path), name, depth, turned, choices.crop), files, shape, _dtype(depth), decode)
        names = np.array(["/".join(place) for place in places])
        parts[name] = Raw(x, labels, names=names, depth=depth, resized=resizes, beside=(root,), groups=groups)
    return with_parts(parts)


def _with_our_limit() -> warnings.catch_warnings:
    return warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)


def read(path: Path, choices: Choices) -> Raw:
    with _with_our_limit():
        return _read(path, choices)


def read_listed(files: Sequence[Path], choices: Choices) -> np.ndarray:
    """The images of single files, in their order, without the cache."""
    with _with_our_limit():
        headers = _headers(Path(), [file.parts for file in files], choices.turns("files"))
        shape, depth = _shape(headers, choices)[0], _depth(headers, choices)
        decode = _decoder(headers.values(), shape, depth, choices)
        return collected((len(files), *shape), _dtype(depth), (decode(file)[None] for file in files))
