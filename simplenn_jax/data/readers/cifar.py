"""CIFAR's binary files: each record is a label (two in CIFAR-100) and 32x32x3 pixels by plane."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from simplenn_jax.base.errors import InputError
from simplenn_jax.data.limits import check_room
from simplenn_jax.data.readers.raw import Choices, Raw

_PIXELS = 3072


def _records(files: Mapping[str, bytes]) -> Raw:
    images, labels = [], []
    for name, content in sorted(files.items()):
        width = next((w for w in (_PIXELS + 1, _PIXELS + 2) if content and len(content) % w == 0), None)
        if width is None:
            raise InputError(f"{name} has {len(content)} bytes, which is no whole number of CIFAR records")
        records = np.frombuffer(content, np.uint8).reshape(-1, width)
        images.append(records[:, -_PIXELS:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
        labels.append(records[:, -_PIXELS - 1])
    joined = np.empty((sum(map(len, images)), 32, 32, 3), np.uint8)
    return Raw(np.concatenate(images, out=joined), np.concatenate(labels))


def _contents(path: Path) -> dict[str, bytes]:
    paths = list(path.glob("*.bin")) if path.is_dir() else [path]
    check_room([sum(file.stat().st_size for file in paths)], 1)
    return {file.name: file.read_bytes() for file in paths}


def read(path: Path, choices: Choices) -> Raw:
    """One .bin file, or a folder of them."""
    files = _contents(path)
    tests = {name: content for name, content in files.items() if name.startswith("test")}
    trains = {name: content for name, content in files.items() if name not in tests}
    return _records(trains)._replace(test=_records(tests)) if trains and tests else _records(files)
