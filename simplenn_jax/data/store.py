"""The cache on disk: images that are decoded once, their features, and the folders that hold them."""

import concurrent.futures
import contextlib
import hashlib
import itertools
import math
import os
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from tqdm import tqdm

from simplenn_jax.base.cache import private_folder
from simplenn_jax.base.errors import InputError
from simplenn_jax.base.machine import usable_cores
from simplenn_jax.base.mapped import MOST_IN_MEMORY, check_disk, collected, in_blocks

_DIGEST, _BATCH_BYTES, _UNUSED_SECONDS = 16, 2**24, 30 * 86400
# A kill loses the features of at most so many images.
_KEPT_AT_ONCE = 128


def digest(*facts: Any) -> bytes:
    return hashlib.blake2b(ascii(facts).encode(), digest_size=_DIGEST).digest()


def identity(file: Path) -> bytes:
    """It changes whenever the file does."""
    stat = file.stat()
    return digest(str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def entry(kind: str, *key: Any) -> Path:
    """The cache's folder for `key`. Folders of this kind that have not been used for 30 days are removed."""
    folder = private_folder(kind) / digest(*key).hex()
    folder.mkdir(exist_ok=True)
    os.utime(folder)
    for other in os.scandir(folder.parent):
        if other.is_dir() and time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
            shutil.rmtree(other, ignore_errors=True)
    return folder


def refuse_all(failures: Sequence[InputError], mend: str) -> None:
    if failures:
        more = f"; and {len(failures) - 10} more" if len(failures) > 10 else ""
        raise InputError(f"{'; '.join(map(str, failures[:10]))}{more}; {mend}")


class _Store:
    """Rows in one file. The index holds that file's name, and then the identity of each row that counts."""

    def __init__(self, folder: Path, shape: tuple[int, ...], dtype: Any) -> None:
        self._index, self._shape, self._dtype = folder / "identities", shape, dtype
        self.row_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        if not self._index.exists():
            self._switch_to(os.urandom(_DIGEST), [])
        index = self._index.read_bytes()
        self._rows = self._file_of(index[:_DIGEST])
        self._rows.touch()
        count = min(len(index) // _DIGEST - 1, self._rows.stat().st_size // self.row_bytes)
        os.truncate(self._index, (1 + count) * _DIGEST)
        if self._rows.stat().st_size > count * self.row_bytes:
            os.truncate(self._rows, count * self.row_bytes)
        self.names = [index[i * _DIGEST : (i + 1) * _DIGEST] for i in range(1, count + 1)]

    def _file_of(self, generation: bytes) -> Path:
        return self._index.with_name(f"{generation.hex()}.rows")

    def _switch_to(self, generation: bytes, names: list[bytes]) -> None:
        """Windows cannot replace or remove a file that a `Dataset` still maps, so each has its own name."""
        new = self._index.with_suffix(".new")
        new.write_bytes(generation + b"".join(names))
        new.replace(self._index)
        self._rows, self.names = self._file_of(generation), names
        for old in set(self._index.parent.glob("*rows")) - {self._rows}:
            with contextlib.suppress(PermissionError):
                old.unlink()

    def append(self, rows: dict[bytes, np.ndarray]) -> None:
        with self._rows.open("ab") as file:
            file.writelines(np.ascontiguousarray(row, self._dtype).data for row in rows.values())
            file.flush()
            os.fsync(file.fileno())
        with self._index.open("ab") as file:
            file.writelines(rows)
        self.names += rows

    def mapped(self) -> np.ndarray:
        return np.asarray(np.memmap(self._rows, self._dtype, "r", shape=(len(self.names), *self._shape)))

    def arrange(self, names: list[bytes]) -> None:
        """Keep only these rows, in this order. A process that has mapped the old file keeps it."""
        if names == self.names:
            return
        check_disk(self._rows.parent, len(names) * self.row_bytes)
        places = {name: place for place, name in enumerate(self.names)}
        generation = os.urandom(_DIGEST)
        with self._file_of(generation).open("wb") as file:
            rows = np.array([places[name] for name in names])
            file.writelines(part.data for part in in_blocks(self.mapped(), rows))
            file.flush()
            os.fsync(file.fileno())
        self._switch_to(generation, names)


def remembered(
    key: Any,
    names: Sequence[bytes],
    width: int,
    dtype: Any,
    compute: Callable[[np.ndarray], Iterable[np.ndarray]],
) -> np.ndarray:
    """A row for each name. `compute` gives those at some places, which the cache under `key` still lacks."""
    folder = entry("features", key, width, np.dtype(dtype).name)
    with filelock.FileLock(folder / "lock"):
        store = _Store(folder, (width,), dtype)
        known = set(store.names)
        missing = {name: place for place, name in enumerate(names) if name not in known}
        check_disk(folder, len(missing) * store.row_bytes)
        rows = (
            (row for block in compute(np.array(list(missing.values()))) for row in block) if missing else ()
        )
        pairs = zip(missing, rows, strict=True)
        while batch := dict(itertools.islice(pairs, _KEPT_AT_ONCE)):
            store.append(batch)
        places = {name: place for place, name in enumerate(store.names)}
        found = in_blocks(store.mapped(), np.array([places[name] for name in names]))
        return collected((len(names), width), dtype, found)


def decoded(
    key: Any, files: Sequence[Path], shape: tuple[int, ...], dtype: Any, decode: Callable[[Path], np.ndarray]
) -> np.ndarray:
    """`decode` of each file, on all cores, unless the cache has it under `key`. A large set is mapped."""
    folder, names = entry("images", key, shape, np.dtype(dtype).name), list(map(identity, files))

    def attempt(pairs: Sequence[tuple[bytes, Path]]) -> dict[bytes, Any]:
        results: dict[bytes, Any] = {}
        for name, file in pairs:
            try:
                results[name] = decode(file)
            except InputError as error:
                results[name] = error
        return results

    with filelock.FileLock(folder / "lock"), concurrent.futures.ThreadPoolExecutor(usable_cores()) as pool:
        store, failures = _Store(folder, shape, dtype), []
        known, step = set(store.names), min(max(_BATCH_BYTES // store.row_bytes, usable_cores()), 512)
        missing = [pair for pair in zip(names, files, strict=True) if pair[0] not in known]
        check_disk(folder, len(missing) * store.row_bytes)
        with tqdm(
            desc="decoding", total=len(missing), unit=" images", disable=None, delay=1, leave=False
        ) as bar:
            for batch in (missing[start : start + step] for start in range(0, len(missing), step)):
                shares = [batch[start : start + 4] for start in range(0, len(batch), 4)]
                results = {name: row for share in pool.map(attempt, shares) for name, row in share.items()}
                failures += [row for row in results.values() if isinstance(row, InputError)]
                store.append({name: row for name, row in results.items() if isinstance(row, np.ndarray)})
                bar.update(len(batch))
        refuse_all(
            failures, "mend or remove what is damaged; the other images are kept, and not decoded again"
        )
        store.arrange(names)
        images = store.mapped()
    return images if images.nbytes > MOST_IN_MEMORY else images.copy()
