"""IDX, the format of MNIST: two zero bytes, a type, a rank, big-endian sizes, then the values."""

import re
from pathlib import Path

import numpy as np

from simplenn_jax.base.errors import InputError
from simplenn_jax.data.limits import check_room
from simplenn_jax.data.readers.raw import Choices, Raw, open_file

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(path: Path) -> bool:
    return re.search(r"(ubyte|[-._]idx\d?)(\.gz|\.bz2|\.xz)?$", path.name.lower()) is not None


def read_array(path: Path) -> np.ndarray:
    with open_file(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or not 1 <= magic[3] <= 4:
            raise InputError(f"{path.name} does not start as an IDX file does")
        sizes = file.read(4 * magic[3])
        if len(sizes) < 4 * magic[3]:
            raise InputError(f"{path.name} is cut short within its header; fetch it again")
        shape, dtype = np.frombuffer(sizes, ">u4").tolist(), np.dtype(_TYPES[magic[2]])
        check_room(shape, dtype.itemsize, f"the array in {path.name}")
        array = np.empty(shape, dtype)
        flat, filled = array.reshape(-1).view(np.uint8), 0
        while filled < len(flat) and (piece := file.read(min(2**22, len(flat) - filled))):
            flat[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
            filled += len(piece)
        if filled < len(flat):
            raise InputError(f"{path.name} is cut short: {filled} of {len(flat)} bytes; fetch it again")
        if file.read(1):
            raise InputError(f"{path.name} has more bytes than its header's shape {tuple(shape)} takes")
    return array


def _with_labels(images: Path, choices: Choices) -> Raw:
    stem = images.name.split("images")[0] + "labels"
    twins = sorted(file for file in images.parent.iterdir() if file.name.startswith(stem) and is_idx(file))
    labels = images.parent / choices.y_key if choices.y_key else next(iter(twins), None)
    if labels is None and choices.labelled:
        raise InputError(f"no IDX file named {stem}... is beside it; name the labels' file with --y_key")
    if labels is None:
        return Raw(read_array(images), None)
    return Raw(read_array(images), read_array(labels), beside=(labels,))


def read(path: Path, choices: Choices) -> Raw:
    """An images file with its labels beside it, or a folder with a training and a test pair."""
    if path.is_file():
        return _with_labels(path, choices)
    files = sorted(file for file in path.iterdir() if is_idx(file) and "images" in file.name)
    # A file may be there both packed and unpacked.
    files = list({file.name.split("images")[0]: file for file in files}.values())
    tests = [file for file in files if re.search("t10k|test", file.name)]
    trains = [file for file in files if file not in tests]
    if len(files) == 1:
        return _with_labels(files[0], choices)
    if len(trains) != 1 or len(tests) != 1:
        raise InputError(f"give one of its images files: {', '.join(f.name for f in files) or 'it has none'}")
    return _with_labels(trains[0], choices)._replace(test=_with_labels(tests[0], choices))
