"""HDF5 files, and MATLAB v7.3 files, which are HDF5 with the axes reversed."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.sparse

from simplenn_jax.data.limits import check_room
from simplenn_jax.data.readers.raw import Choices, Raw
from simplenn_jax.data.readers.variables import from_cells, from_variables


def _array(node: Any) -> np.ndarray:
    check_room(node.shape, node.dtype.itemsize, f"the array {node.name!r}")
    return node[()]


def _matlab_value(file: Any, node: Any) -> Any:
    if "MATLAB_sparse" in node.attrs:
        parts = [_array(node[name]) for name in ("data", "ir", "jc")]
        matrix = scipy.sparse.csc_array(tuple(parts), (int(node.attrs["MATLAB_sparse"]), len(parts[2]) - 1))
        matrix.check_format()
        return matrix
    kind = node.attrs.get("MATLAB_class")
    if kind == b"cell":
        return from_cells(node.name[1:], [_matlab_value(file, file[item]) for item in _array(node).ravel()])
    if kind == b"char":
        return np.array(["".join(map(chr, row)).rstrip() for row in _array(node).T])
    return _array(node).T


def read(path: Path, choices: Choices) -> Raw:
    with h5py.File(path, "r") as file:
        shapes, matlab = {}, any("MATLAB_class" in node.attrs for node in file.values() if node is not None)

        def note(name: str, node: Any) -> None:
            if "MATLAB_object_decode" in node.attrs:
                return
            if "MATLAB_sparse" in node.attrs:
                shapes[name] = (int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1)
            elif (
                isinstance(node, h5py.Dataset) and name[0] != "#" and "MATLAB_sparse" not in node.parent.attrs
            ):
                shapes[name] = (node.shape or ())[:: -1 if matlab else 1]

        file.visititems(note)
        return from_variables(
            shapes,
            lambda name: _matlab_value(file, file[name]) if matlab else _array(file[name]),
            choices,
            matlab,
        )
