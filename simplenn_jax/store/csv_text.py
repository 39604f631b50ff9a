"""CSV in which a user's text stays text."""

import csv
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from simplenn_jax.store.storage import replacing


def _cell(value: Any) -> Any:
    # A spreadsheet would run these as formulas; a leading apostrophe marks text.
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ")[:1] in tuple("=+-@\t\r") else value


def csv_lines(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> Iterator[bytes]:
    """In UTF-8. A file's name that is not UTF-8 keeps its own bytes."""
    for row in itertools.chain([header], rows):
        text = io.StringIO()
        csv.writer(text).writerow(map(_cell, row))
        yield f"{text.getvalue()[:-2]}\n".encode("utf-8", "surrogateescape")


def write_csv(path: str | os.PathLike[str], header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> None:
    with replacing(path) as file:
        file.writelines(csv_lines(header, rows))
