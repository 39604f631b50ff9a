"""Arrays that are mapped from a file, and read so that they never gather in this process's memory."""

import math
import mmap
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from simplenn_jax.base.cache import private_folder
from simplenn_jax.base.errors import InputError
from simplenn_jax.base.sizes import format_size

# An array that we make ourselves stays on the disk if it is larger than this.
MOST_IN_MEMORY = 2**27
# One row can bring in 2 MB of the file, so pages are given back after this many rows.
_ROWS = 16


def _mapping(array: Any) -> mmap.mmap | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) and memoryview(array).readonly else None


def is_mapped(array: Any) -> bool:
    return _mapping(array) is not None


def release(array: Any) -> None:
    """Give back the pages that have been read. The system's file cache still has them."""
    if (mapping := _mapping(array)) is not None and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


def blocks(array: Any) -> Iterator[slice]:
    """Slices of about a million values, so that a pass over a large array makes no large temporary."""
    step = max(1, 2**20 // max(1, math.prod(array.shape[1:])))
    for start in range(0, array.shape[0], step):
        yield slice(start, start + step)
        release(array)


def gathered(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`array[rows]`."""
    if not is_mapped(array):
        return array[rows]
    found = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for start in range(0, len(rows), _ROWS):
        found[start : start + _ROWS] = array[rows[start : start + _ROWS]]
        release(array)
    return found


def in_blocks(array: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """`array[rows]`, a few million values at a time."""
    step = max(1, 2**22 // max(1, math.prod(array.shape[1:])))
    return (gathered(array, rows[start : start + step]) for start in range(0, len(rows), step))


def check_disk(folder: Path, need: int) -> None:
    if need > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"it needs {format_size(need)} in {folder}, which has {format_size(free)} free; make room, "
            "choose a smaller size (--resize), or move the cache with SIMPLENN_CACHE"
        )


def collected(shape: tuple[int, ...], dtype: Any, parts: Iterable[np.ndarray]) -> np.ndarray:
    """`parts` one after another. A large result is read-only, and mapped from a file that goes with it."""
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) <= MOST_IN_MEMORY:
        array, filled = np.empty(shape, dtype), 0
        for part in parts:
            array[filled : (filled := filled + len(part))] = part.reshape(len(part), *shape[1:])
        return array
    check_disk(folder := private_folder("images"), size)
    with tempfile.TemporaryFile(dir=folder) as file:
        for part in parts:
            file.write(np.ascontiguousarray(part, dtype).data)
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r", shape=shape))
