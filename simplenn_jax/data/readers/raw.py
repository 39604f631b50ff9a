"""What readers take and give."""

import bz2
import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.sizes import format_size
from simplenn_jax.data.limits import EXPANSION_FLOOR, MAX_EXPANSION, MAX_LINE

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}


class Choices(NamedTuple):
    """The user's answers where a file is ambiguous; see `load_dataset`."""

    x_key: str | None = None
    y_key: str | None = None
    label_column: str | None = None
    index_base: int | None = None
    labelled: bool = True


class Raw(NamedTuple):
    """Arrays as stored. `narrow` is as for `clean_images`; `index_base` is that of a LIBSVM file."""

    x: Any
    y: Any
    test: "Raw | None" = None
    narrow: str = "refuse"
    index_base: int | None = None


def inner_suffix(path: Path) -> str:
    """The suffix under any compression."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


def open_file(path: Path, mode: str = "rb", **options: Any) -> IO[Any]:
    return _OPENERS.get(path.suffix.lower(), open)(path, mode, **options)


def text_lines(path: Path) -> Iterator[str]:
    """The lines of a text file, plain or compressed, within the limits of size."""
    limit, seen = max(EXPANSION_FLOOR, MAX_EXPANSION * path.stat().st_size), 0
    with open_file(path, "rt", encoding="utf-8-sig") as file:
        while line := file.readline(MAX_LINE):
            seen += len(line)
            if len(line) == MAX_LINE:
                raise InputError(f"a line is longer than the limit of {format_size(MAX_LINE)}")
            if seen > limit:
                raise InputError(f"it expands past the limit of {format_size(limit)}; unpack it first")
            yield line
