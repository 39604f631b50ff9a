"""CSV: a row an image, with the label in one column."""

import array
import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from simplenn_jax.base.errors import InputError
from simplenn_jax.data.labels import from_text
from simplenn_jax.data.limits import check_room
from simplenn_jax.data.readers.raw import Choices, Raw, text_lines


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its line number. Comments and a title come before the table."""
    lines = text_lines(path)
    start = list(itertools.islice(lines, 20))
    # Decimal commas can match the count of the true separator, so commas come last.
    delimiter = max("\t;,", key=lambda mark: 2 * "".join(start).count(mark) / (3 if mark == "," else 1))
    reader = csv.reader(itertools.chain(start, lines), delimiter=delimiter, skipinitialspace=True)
    begun = False
    for row in reader:
        while row and not row[-1].strip():
            row.pop()
        begun = begun or (len(row) > 1 and not row[0].startswith("#"))
        if row and begun:
            yield reader.line_num, row


def _label_column(names: list[str] | None, width: int, choices: Choices) -> int | None:
    wanted = str(choices.label_column or "label").strip().casefold()
    matches = [i for i, name in enumerate(names or ()) if name.strip().casefold() == wanted]
    if len(matches) == 1:
        return matches[0]
    places = {"first": 0, "last": width - 1, "-1": width - 1} | {str(i): i for i in range(width)}
    if wanted in places:
        return places[wanted]
    if not matches and not choices.labelled and choices.label_column is None:
        return None
    candidates = ", ".join(map(repr, [*names[:2], *names[2:][-1:]])) + " and so on, " if names else ""
    raise InputError(
        f"{len(matches) or 'no'} columns are named {wanted!r}; choose the label with --label_column: "
        f"{candidates}first, last, or a number from 0"
    )


def _numbers(cells: list[str], number: int) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):  # Infinite pixels are refused later, by instance.
            return np.array("\n".join(cells).replace(",", ".").split("\n"), np.float64).astype(np.float32)
    except ValueError:
        cell = next((cell for cell in cells if not _is_number(cell)), "\n")
        raise InputError(f"line {number}: the pixel {cell[:20]!r} is not a number") from None


def _pixel_columns(names: list[str] | None, columns: list[int]) -> list[int]:
    """Columns named like pixel0, pixel1 and so on go by their numbers; others by their places."""
    matches = [re.fullmatch(r"(\D*)([0-9]{1,9})", names[i].strip()) for i in columns] if names else []
    numbered = [match for match in matches if match]
    if len(numbered) < len(columns) or len({match[1] for match in numbered}) != 1:
        return columns
    return [i for _, i in sorted(zip((int(match[2]) for match in numbered), columns, strict=True))]


def read(path: Path, choices: Choices) -> Raw:
    rows = _rows(path)
    number, first = next(rows, (0, []))
    if not first:
        raise InputError("it has no rows with cells separated by commas, semicolons or tabs")
    words = [cell.strip().casefold() for cell in first if not _is_number(cell)]
    named = len(words) > 1 or words in (["label"], [str(choices.label_column).casefold()])
    column = _label_column(first if named else None, len(first), choices)
    # A first column without a name, or "id", numbers the rows, as pandas and Kaggle write it.
    dropped = {column, 0 if named and first[0].strip().casefold() in ("", "id") else None} - {None}
    columns = _pixel_columns(first if named else None, [i for i in range(len(first)) if i not in dropped])
    labels, values, count = [], array.array("f"), 0
    for number, row in rows if named else itertools.chain([(number, first)], rows):  # noqa: B020
        if len(row) != len(first):
            raise InputError(f"line {number} has {len(row)} cells, but the first row has {len(first)}")
        if column is not None:
            labels.append(row[column].strip())
            if not labels[-1]:
                raise InputError(f"line {number} has no label")
        values.frombytes(_numbers([row[i] for i in columns], number).tobytes())
        count += 1
        if len(values) % 2**22 < len(first):
            check_room([len(values)], 4)
    pixels = np.frombuffer(values, np.float32).reshape(count, len(columns))
    return Raw(pixels, None if column is None else from_text(labels))
