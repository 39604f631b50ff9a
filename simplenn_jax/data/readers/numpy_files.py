"""NumPy's .npz and .npy."""

import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from simplenn_jax.base.errors import InputError
from simplenn_jax.data.limits import check_room
from simplenn_jax.data.readers.raw import Choices, Raw
from simplenn_jax.data.readers.variables import from_variables


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(file)
    return shape, dtype


def _refuse_objects(name: str, dtype: np.dtype) -> None:
    if dtype.hasobject:
        raise InputError(f"{name!r} holds pickled objects, which are never loaded; save numbers or str")


def read_npz(path: Path, choices: Choices) -> Raw:
    with zipfile.ZipFile(path) as archive:
        headers = {
            name[:-4]: _header(archive.open(name)) for name in archive.namelist() if name.endswith(".npy")
        }
        for name, (_, dtype) in headers.items():
            _refuse_objects(name, dtype)

        def variable(name: str) -> np.ndarray:
            check_room(headers[name][0], headers[name][1].itemsize, f"the array {name!r}")
            return npy.read_array(archive.open(f"{name}.npy"), allow_pickle=False)

        return from_variables({name: shape for name, (shape, _) in headers.items()}, variable, choices)


def _mapped(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        _refuse_objects(path.name, _header(file)[1])
    return np.load(path, mmap_mode="r", allow_pickle=False)


def read_npy(path: Path, choices: Choices) -> Raw:
    """A folder of .npy files; or one, whose labels are in the file that `y_key` names or in its twin."""
    if path.is_dir():
        arrays = {file.stem: _mapped(file) for file in sorted(path.glob("*.npy"))}
        return from_variables({name: a.shape for name, a in arrays.items()}, arrays.__getitem__, choices)
    x = _mapped(path)
    swaps = (("images", "labels"), ("x", "y"), ("X", "y"), ("X", "Y"))
    twins = [path.with_name(path.name.replace(a, b, 1)) for a, b in swaps if a in path.stem]
    labels = path.parent / choices.y_key if choices.y_key else next(filter(Path.is_file, twins), None)
    if labels is None and choices.labelled:
        raise InputError("it holds no labels; name their .npy file with --y_key, or give the folder of both")
    return Raw(x, None) if labels is None else Raw(x, _mapped(labels), beside=(labels,))
