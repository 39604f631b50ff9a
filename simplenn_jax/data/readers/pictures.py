"""Image files: one, a folder of them, a folder per class, or a folder with a table of labels."""

import contextlib
import functools
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from simplenn_jax.base.errors import InputError, notice, warn
from simplenn_jax.base.machine import usable_cores
from simplenn_jax.data.images import Dim, check_dim
from simplenn_jax.data.labels import from_text
from simplenn_jax.data.limits import check_room
from simplenn_jax.data.readers import folders, listing
from simplenn_jax.data.readers.decoding import Header, header_of, is_picture, pixels_of
from simplenn_jax.data.readers.folders import Place
from simplenn_jax.data.readers.raw import Choices, Raw, with_parts
from simplenn_jax.data.store import decoded, refuse_all

# For each part, its images in order, and their labels if they have any.
Layout = dict[str, tuple[list[Place], np.ndarray | None]]


def _from_folders(parts: Mapping[str, list[Place]], depth: int) -> Layout:
    found = {part: folders.by_class(places, depth) for part, places in parts.items()}
    known, layout = set((found["train"] or {}).values()), {}
    for part, classes in found.items():
        names = set((classes or {}).values())
        # A test part is often one folder, named "unknown" or "images".
        unlabelled = not classes or (len(names) == 1 and len(known) > 1 and names.isdisjoint(known))
        numbered = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in names | known)
        places = folders.in_order(parts[part])
        labels = (
            None
            if unlabelled or not classes
            else np.array([classes[p] for p in places], np.int64 if numbered else str)
        )
        layout[part] = places, labels
    return layout


def _from_tables(parts: Mapping[str, list[Place]], entries: Mapping[Place, listing.Entry]) -> Layout:
    members: dict[str, list[Place]] = {}
    left_out = []
    for part, places in parts.items():
        has_entries = part == "train" or any(place in entries for place in places)
        for place in places:
            if place in entries or not has_entries:
                members.setdefault((entries[place].part if has_entries else None) or part, []).append(place)
            else:
                left_out.append(place)
    if left_out:
        warn(f"{len(left_out)} images are in no table, and are skipped, such as {'/'.join(left_out[0])}")
    layout = {}
    for part, places in members.items():
        places = folders.in_order(places)
        labels = [
            entry.label for place in places if (entry := entries.get(place)) and entry.label is not None
        ]
        layout[part] = places, from_text(labels) if len(labels) == len(places) else None
    return layout


def _doubt_folders(
    root: Path, tables: Sequence[Place], parts: Mapping[str, list[Place]], layout: Layout
) -> None:
    with contextlib.suppress(InputError):  # A table that cannot be read is none of ours.
        entries, (places, labels) = (
            listing.listed(root, tables, parts, Choices(labelled=False)),
            layout["train"],
        )
        named = zip(places, np.asarray(labels).tolist(), strict=True)
        pairs = {
            (entries[place].label, name) for place, name in named if place in entries and entries[place].label
        }
        if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
            warn(
                "the folders are taken for the classes, although a table gives other labels; "
                "--label_column takes those"
            )


def _layout(path: Path, choices: Choices) -> tuple[Path, Layout]:
    """`path` is a folder, a table of its files, or one image."""
    if path.is_file() and is_picture(path):
        return path.parent, {"train": ([(path.name,)], None)}
    root = path if path.is_dir() else path.parent
    images, tables, skipped = folders.contents_of(root)
    if not images:
        raise InputError(_nothing(root, [*tables, *skipped]))
    folders.tell_skipped(skipped)
    parts, depth = folders.by_part(images)
    in_folders = len({place[:-1] for place in parts["train"]}) > 1
    if path.is_file() or choices.label_column or not in_folders:
        if entries := listing.listed(root, [(path.name,)] if path.is_file() else tables, parts, choices):
            notice("the labels come from the table that lists the files")
            return root, _from_tables(parts, entries)
        if path.is_file():
            raise InputError("it has no column that names the images in its folder")
    layout = _from_folders(parts, depth)
    if in_folders and layout["train"][1] is not None:
        _doubt_folders(root, tables, parts, layout)
    return root, layout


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


def _turned(file: Path, shape: Dim, depth: int) -> np.ndarray:
    return pixels_of(file, (shape[1], shape[0], shape[2]), depth).swapaxes(0, 1)


def read(path: Path, choices: Choices) -> Raw:
    with warnings.catch_warnings(
        action="ignore", category=Image.DecompressionBombWarning
    ):  # We have a limit.
        (root, layout), turned = _layout(path, choices), choices.turns("files")
        main = "train" if "train" in layout else next(iter(layout))
        if layout[main][1] is None and choices.labelled:
            raise folders.no_class(layout[main][0][0])
        headers = {part: _headers(root, places, turned) for part, (places, _) in layout.items()}
        (shape, resizes), depth = _shape(headers[main], choices), _depth(headers[main], choices)
        largest = max(rows * columns for part in headers.values() for (rows, columns), _, _ in part.values())
        check_room([largest], 4 * usable_cores(), "decoding its largest image")
        decode, parts = functools.partial(_turned if turned else pixels_of, shape=shape, depth=depth), {}
        for part, (places, labels) in layout.items():
            files, dtype = (
                [root.joinpath(*place) for place in places],
                np.uint8 if depth == 255 else np.float32,
            )
            x = decoded((str(path), part, depth, turned), files, shape, dtype, decode)
            parts[part] = Raw(
                x, labels, names=np.array(["/".join(p) for p in places]), depth=depth, resized=resizes
            )
    return with_parts(parts)
