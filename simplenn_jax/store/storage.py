"""Writing files whole or not at all, and the container that models and checkpoints share."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy

from simplenn_jax.base.errors import InputError

FORMAT_VERSION = 3
PARTIAL = ".partial"
_HEADER = "simplenn_jax"


def is_special(path: Path) -> bool:
    """Whether it is a pipe, a device or an open stream, which is written to and never replaced."""
    is_stream = path.absolute().parent in (Path("/dev"), Path("/dev/fd"))
    return path.exists() and not path.is_dir() and (is_stream or not path.is_file())


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file to write. After an error, a crash or a full disk, `path` holds the old content or the new."""
    if is_special(Path(path)):
        with open(path, "ab") as file:
            yield file
        return
    target = Path(path).resolve()  # A link stays a link.
    partial = target.with_name(f".{target.name}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def check_version(header: Mapping[str, Any]) -> None:
    version = header.get("format_version")
    if not isinstance(version, int):
        raise InputError("it has no format version, so simplenn-jax did not write it")
    if version > FORMAT_VERSION:
        raise InputError(
            f"it has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade"
        )


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, allow_nan=False)
    write_atomically(path, f"{text}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise InputError(f"{path.name} is not valid JSON: {error}") from None
    check_version(content)
    return content


def pack(kind: str, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> bytes:
    """A safetensors file whose metadata is one JSON document."""
    metadata = {_HEADER: json.dumps({"format_version": FORMAT_VERSION, "kind": kind, **header})}
    return safetensors.numpy.save({name: np.asarray(a, order="C") for name, a in arrays.items()}, metadata)


def unpack(kind: str, path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[_HEADER])
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise InputError(
            f"it is not a whole simplenn-jax {kind} ({error}); pickles are never loaded"
        ) from None
    check_version(header)
    if header.get("kind") != kind:
        raise InputError(f"it is a {header.get('kind')}, not a {kind}")
    return arrays, header
