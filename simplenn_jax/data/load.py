"""From a path or a name to a `Dataset`."""

import dataclasses
import errno
import importlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from simplenn_jax.base.errors import InputError, check_choice, naming
from simplenn_jax.base.mapped import blocks, collected
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.data.images import Dim, check_dim, clean_images
from simplenn_jax.data.kinds import KINDS, Labels
from simplenn_jax.data.named import NAMED_SETS, fetch
from simplenn_jax.data.readers import archive, decoding, idx, listing
from simplenn_jax.data.readers.columns import NONE
from simplenn_jax.data.readers.raw import (
    Choices,
    Like,
    Raw,
    inner_suffix,
    refuse_other_formats,
    refuse_pointer,
    text_lines,
)
from simplenn_jax.data.resizing import Size, SizeRule, check_size, resized

SAMPLE = "sample"
_SAMPLE_FILE = Path(__file__).with_name("fashion-sample.npz")

# As "module.function", so that SciPy and h5py load only for the files that need them.
_READERS = {
    ".mat": "matlab.read",
    ".npz": "numpy_files.read_npz",
    ".npy": "numpy_files.read_npy",
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), "hdf5.read"),
    ".bin": "cifar.read",
}


def _text_reader(path: Path) -> str:
    lines = (line.partition("#")[0].strip() for line in text_lines(path))
    start = " ".join(itertools.islice(filter(None, lines), 20))
    pairs = any(word.partition(":")[0].isdigit() and ":" in word for word in start.split())
    if inner_suffix(path) not in (".csv", ".tsv") and (pairs or not start):
        return "libsvm.read"
    return "pictures.read" if listing.lists_files(path) else "table.read"


def _reader(path: Path, choices: Choices) -> str:
    pictures = "pictures.read"
    if path.is_dir():
        files = [file for file in path.iterdir() if file.is_file()]
        kinds = [_READERS[suffix] for suffix in (".bin", ".npy") if any(f.suffix == suffix for f in files)]
        return "idx.read" if any(map(idx.is_idx, files)) else next(iter(kinds), pictures)
    if idx.is_idx(path):
        return "idx.read"
    if reader := _READERS.get(inner_suffix(path)):
        return reader
    refuse_other_formats(path)
    return pictures if choices.file_column or decoding.is_picture(path) else _text_reader(path)


def _read(path: Path, choices: Choices) -> Raw:
    if not path.exists():
        raise InputError(f"no such file or folder; the named sets are {', '.join(NAMED_SETS)} and {SAMPLE}")
    try:
        if path.is_file():
            refuse_pointer(path)
        path = archive.unpacked(path) if archive.is_archive(path) else path
        module, function = _reader(path, choices).split(".")
        return getattr(importlib.import_module(f"simplenn_jax.data.readers.{module}"), function)(
            path, choices
        )
    except (InputError, UnicodeDecodeError, MemoryError):
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        if isinstance(error, OSError) and error.errno not in (
            None,
            errno.EINVAL,
        ):  # The system's, and not the file's.
            raise InputError(
                f"{error.strerror}: {error.filename or 'while it was read into the cache'}"
            ) from error
        raise InputError(f"it is damaged, cut short or not what its name says ({error})") from error


def _read_named(name: str, choices: Choices) -> Raw:
    files = [_SAMPLE_FILE] if name == SAMPLE else fetch(name)
    if len(files) == 2:
        return _read(files[0], choices)._replace(test=_read(files[1], choices))
    return _read(files[0] if len(files) == 1 else files[0].parent, choices)


def _storage(raw: Raw) -> str:
    return "files" if raw.names is not None else "rows" if len(np.shape(raw.x)) == 2 else "arrays"


def _upright(raw: Raw, dim: Dim | None, choices: Choices) -> np.ndarray:
    if _storage(raw) == "files":
        return clean_images(raw.x, raw.x.shape[1:], choices.pixel_order)
    if _storage(raw) == "rows" or not choices.turns("arrays"):
        return clean_images(raw.x, dim, choices.pixel_order, raw.narrow)
    images = clean_images(raw.x, dim and (dim[1], dim[0], dim[2])).swapaxes(1, 2)
    return collected(images.shape, images.dtype, (images[part] for part in blocks(images)))


def _dataset(
    images: np.ndarray, raw: Raw, task: str | None, source: dict[str, Any], inputs: tuple[Path, ...]
) -> Dataset:
    labels, told, names = raw.y if isinstance(raw.y, Labels) else (raw.y, None, None)
    return Dataset(
        images,
        labels,
        None,
        source,
        names=raw.names,
        inputs=inputs,
        task=task or told,
        label_names=names,
        groups=raw.groups,
    )


def load_dataset(
    path: str | os.PathLike[str] = SAMPLE,
    dim: Dim | None = None,
    *,
    pixel_order: str = "row",
    x_key: str | None = None,
    y_key: str | None = None,
    label_column: str | int | Sequence[str | int] | None = None,
    file_column: str | int | None = None,
    split_column: str | int | None = None,
    split_by: str | int | None = None,
    task: str | None = None,
    table: str | os.PathLike[str] | None = None,
    index_base: int | None = None,
    labelled: bool = True,
    resize: Size | SizeRule | None = None,
    crop: bool | None = None,
    like: Sequence[Any] = (),
    part: str | None = None,
) -> Dataset:
    """Read a file, folder, archive or named set ("mnist", "fashion-mnist", "cifar10", "svhn", "sample").

    Args:
        dim: Rows, columns and channels as stored; inferred where the file tells.
        pixel_order: Whether each channel plane is stored by "row" or by "column".
        x_key: The array of images, where a file has several.
        y_key: The array of labels; for .npy and IDX, their file.
        label_column: A table's column: its name, its number from 0, "first" or "last"; or several.
        file_column: Likewise, the column that names image files.
        split_column: Likewise, the column of parts; or "none".
        split_by: Likewise, the column of groups, which every split keeps together; or "none". By default
            it is a column that is named like a group, such as "patient".
        task: "classification", "multilabel" or "regression"; by default the only one that the labels allow.
        table: The one table to read beside image files; or "none", for the folders alone.
        index_base: The first index of LIBSVM text. By default 0 if the file has a 0, else 1.
        labelled: False accepts data without labels.
        resize: Bring each image to these rows and columns.
        crop: By default, an image is scaled to cover that size, and its centre is cut out. False stretches
            the whole image instead.
        like: What reading a model's training data settled. Pass `**model.reading` to read new data alike.
        part: "val" or "test" gives that part; failing that the test part, and failing that the whole.
    """
    check_choice("index_base", index_base, (0, 1, None))
    check_choice("part", part, ("val", "test", None))
    check_choice("task", task, (*KINDS, None))
    settled = Like.of(like)
    resize = resize if resize is None or callable(resize) else check_size(resize)
    crop = not callable(resize) if crop is None else crop
    dim = None if dim is None else check_dim(dim)
    several = label_column if isinstance(label_column, list | tuple) else [label_column]
    selection = {
        "x_key": x_key,
        "y_key": y_key,
        "label_column": tuple(str(column) for column in several if column is not None),
        "file_column": None if file_column is None else str(file_column),
        "split_column": None if split_column is None else str(split_column),
        "split_by": None if split_by is None else str(split_by),
        "task": task,
        "table": table and str(Path(table).absolute() if Path(table).is_file() else table),
        "labelled": labelled,
        "pixel_order": pixel_order,
        "crop": crop,
    }
    choices = Choices(index_base=index_base, dim=dim, resize=resize, like=settled, **selection)
    named = path == SAMPLE or (path in NAMED_SETS and not Path(path).exists())
    location = Path(path).expanduser().absolute()

    with naming(path):
        raw = _read_named(str(path), choices) if named else _read(location, choices)
        images = _upright(raw, dim, choices)
        stored: Any = images.shape[1:]
        if raw.names is not None:
            size = raw.x.shape[1:3] if raw.resized else None
        else:
            size = resize([stored[:2]] * len(images)) if callable(resize) else resize
        shape = check_dim((*size, (settled.shape or stored)[2])) if size and raw.names is None else stored
        like = Like(settled.storage or _storage(raw), shape, raw.depth)
        source = {"path": path if named else str(location), "dim": stored, **selection}
        source |= {"index_base": raw.index_base, "resize": size, "like": like}
        inputs = (location, *raw.beside, *([Path(table)] if table else []))
        if raw.groups is None and choices.trains and (choices.split_by or NONE).casefold() != NONE:
            raise InputError(f"it has no table with the column {split_by!r} (--split_by)")
        data = _dataset(resized(images, shape, crop), raw, task, source, inputs)
        source["task"] = data.task
        parts = {}
        for name, title, other in (("test", "test", raw.test), ("val", "validation", raw.val)):
            if other is not None:
                with naming(f"its {title} part"):
                    x = resized(_upright(other, stored, choices), shape, crop)
                    parts[name] = _dataset(x, other, data.task, source | {"part": name}, inputs)
        return (part and (parts.get(part) or parts.get("test"))) or dataclasses.replace(data, **parts)
