"""MATLAB files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io
import scipy.io.matlab
import scipy.sparse

from simplenn_jax.base.errors import InputError
from simplenn_jax.data.limits import check_room
from simplenn_jax.data.readers import hdf5
from simplenn_jax.data.readers.raw import Choices, Raw
from simplenn_jax.data.readers.variables import from_cells, from_variables

_BYTES = {"uint8": 1, "int8": 1, "logical": 1, "sparse": 1, "uint16": 2, "int16": 2, "single": 4}
_NO_DATA = ("object", "function", "opaque")


def _listing(path: Path) -> dict[str, tuple[tuple[int, ...], str]]:
    try:
        found = scipy.io.whosmat(path)
    except (
        TypeError
    ):  # SciPy cannot list an object, such as a table or a string, so each variable goes alone.
        found = []
        check_room([path.stat().st_size], 1)
        with path.open("rb") as file:
            for _, single in scipy.io.matlab.varmats_from_mat(file):
                with contextlib.suppress(TypeError):
                    found += scipy.io.whosmat(single)
    return {name: (shape, kind) for name, shape, kind in found if kind not in _NO_DATA and name[:2] != "__"}


def _fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The arrays inside a struct."""
    if value.dtype.names is None:
        yield name, value
    for field in (value.dtype.names or ()) if value.size == 1 and type(value) is np.ndarray else ():
        yield from _fields(f"{name}/{field}", value.flat[0][field])


def _loaded(path: Path, name: str) -> Any:
    return scipy.io.loadmat(path, variable_names=[name], spmatrix=False)[name]


def _plain(name: str, value: Any) -> Any:
    if scipy.sparse.issparse(value):
        value = value.tocsc()  # SciPy 1.15.0 gives another format.
        value.check_format()
    elif value.dtype.kind == "O":
        return from_cells(name, [np.asarray(item) for item in value.ravel()])
    return np.char.rstrip(value) if value.dtype.kind == "U" else value


def read(path: Path, choices: Choices) -> Raw:
    if h5py.is_hdf5(path):
        return hdf5.read(path, choices)
    listing = _listing(path)
    shapes = {name: shape for name, (shape, kind) in listing.items() if kind != "struct"}
    inner: dict[str, Any] = {}

    def variable(name: str) -> Any:
        if name in inner:
            return _plain(name, inner[name])
        shape, kind = listing[name]
        check_room(shape, _BYTES.get(kind, 8), f"the array {name!r}")
        return _plain(name, _loaded(path, name))

    try:
        return from_variables(shapes, variable, choices, matlab=True)
    except InputError:
        if len(shapes) == len(listing):
            raise
    # A struct's header does not tell its size, so structs are read only when the data is nowhere else.
    check_room([path.stat().st_size], 1)
    for name in listing.keys() - shapes.keys():
        inner |= _fields(name, _loaded(path, name))
    return from_variables(
        shapes | {name: inner[name].shape for name in sorted(inner)}, variable, choices, True
    )
