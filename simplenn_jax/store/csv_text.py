"""CSV in which a user's text stays text."""

import csv
import io
import os
from collections.abc import Iterable, Sequence
from typing import Any

from simplenn_jax.store.storage import write_atomically


def _cell(value: Any) -> Any:
    # A spreadsheet would run these as formulas; a leading apostrophe marks text.
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ")[:1] in tuple("=+-@\t\r") else value


def csv_text(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def write_csv(path: str | os.PathLike[str], header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> None:
    write_atomically(path, csv_text(header, rows).encode("utf-8", "replace"))
