"""From a path or a name to a `Dataset`."""

import importlib
import os
from collections.abc import Callable
from pathlib import Path

from simplenn_jax.base.errors import InputError, check_choice, naming
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.data.images import Dim, clean_images
from simplenn_jax.data.named import NAMED_SETS, fetch
from simplenn_jax.data.readers import idx, pictures
from simplenn_jax.data.readers.raw import Choices, Raw, inner_suffix

SAMPLE = "sample"
_SAMPLE_FILE = Path(__file__).with_name("fashion-sample.npz")

# As "module.function", so that SciPy and h5py load only for the files that need them.
_READERS = {
    ".mat": "matlab.read",
    ".npz": "numpy_files.read_npz",
    ".npy": "numpy_files.read_npy",
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), "hdf5.read"),
    **dict.fromkeys((".csv", ".tsv"), "table.read"),
    **dict.fromkeys((".bin", ".tar", ".tgz"), "cifar.read"),
    **dict.fromkeys(pictures.SUFFIXES, "pictures.read"),
}


def _reader(path: Path) -> Callable[[Path, Choices], Raw]:
    if path.is_dir():
        files = [file for file in path.iterdir() if file.is_file()]
        kinds = [_READERS[suffix] for suffix in (".bin", ".npy") if any(f.suffix == suffix for f in files)]
        name = "idx.read" if any(map(idx.is_idx, files)) else next(iter(kinds), "pictures.read")
    else:
        name = "idx.read" if idx.is_idx(path) else _READERS.get(inner_suffix(path), "libsvm.read")
    module, function = name.split(".")
    return getattr(importlib.import_module(f"simplenn_jax.data.readers.{module}"), function)


def _read(path: Path, choices: Choices) -> Raw:
    if not path.exists():
        raise InputError(f"no such file or folder; the named sets are {', '.join(NAMED_SETS)} and {SAMPLE}")
    try:
        return _reader(path)(path, choices)
    except (InputError, UnicodeDecodeError, PermissionError):
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise InputError(f"it is damaged, cut short or not what its name says ({error})") from error


def _read_named(name: str, choices: Choices) -> Raw:
    files = [_SAMPLE_FILE] if name == SAMPLE else fetch(name)
    if len(files) == 2:
        return _read(files[0], choices)._replace(test=_read(files[1], choices))
    return _read(files[0] if len(files) == 1 else files[0].parent, choices)


def load_dataset(
    path: str | os.PathLike[str] = SAMPLE,
    dim: Dim | None = None,
    *,
    pixel_order: str = "row",
    x_key: str | None = None,
    y_key: str | None = None,
    label_column: str | int | None = None,
    index_base: int | None = None,
    labelled: bool = True,
) -> Dataset:
    """Read a file, a folder or a named set ("mnist", "fashion-mnist", "cifar10", "svhn", "sample").

    Args:
        dim: Rows, columns and channels; inferred where the file tells.
        pixel_order: Whether flat rows hold each channel plane by "row" or by "column".
        x_key: The array of images, where a file has several.
        y_key: The array of labels; for .npy and IDX, their file.
        label_column: A CSV column's name, its number from 0, "first" or "last".
        index_base: The first index of LIBSVM text. By default 0 if the file has a 0, else 1.
        labelled: False accepts data without labels.
    """
    check_choice("index_base", index_base, (0, 1, None))
    column = None if label_column is None else str(label_column)
    choices = Choices(x_key, y_key, column, index_base, labelled)
    named = path == SAMPLE or (path in NAMED_SETS and not Path(path).exists())
    location = Path(path).expanduser().absolute()

    def dataset(raw: Raw, dim: Dim | None, test: Dataset | None = None) -> Dataset:
        images = clean_images(raw.x, dim, pixel_order, raw.narrow)
        source = {
            "path": path if named else str(location),
            "dim": images.shape[1:],
            "pixel_order": pixel_order,
        }
        return Dataset(images, raw.y, test, source | choices._asdict() | {"index_base": raw.index_base})

    with naming(path):
        raw = _read_named(str(path), choices) if named else _read(location, choices)
        data = dataset(raw, dim)
        if raw.test is None:
            return data
        with naming("its test part"):
            return Dataset(data.images, data.labels, dataset(raw.test, data.dim), data.source)
