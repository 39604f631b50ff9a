"""MATLAB files."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io
import scipy.sparse

from simplenn_jax.data.limits import check_room
from simplenn_jax.data.readers import hdf5
from simplenn_jax.data.readers.raw import Choices, Raw
from simplenn_jax.data.readers.variables import from_variables

_BYTES = {"uint8": 1, "int8": 1, "logical": 1, "sparse": 1, "uint16": 2, "int16": 2, "single": 4}


def read(path: Path, choices: Choices) -> Raw:
    if h5py.is_hdf5(path):
        return hdf5.read(path, choices)
    listing = {name: (shape, kind) for name, shape, kind in scipy.io.whosmat(path) if kind != "struct"}

    def variable(name: str) -> Any:
        shape, kind = listing[name]
        check_room(shape, _BYTES.get(kind, 8), f"the array {name!r}")
        value = scipy.io.loadmat(path, variable_names=[name])[name]
        if scipy.sparse.issparse(value):
            value.check_format()
        elif kind == "cell":
            return np.array([item.item() for item in value.ravel()])
        return np.char.rstrip(value) if kind == "char" else value

    return from_variables({name: shape for name, (shape, _) in listing.items()}, variable, choices)
