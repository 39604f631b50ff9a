"""A text table's rows, header and special columns."""

import csv
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from simplenn_jax.base.errors import InputError
from simplenn_jax.data.limits import MAX_LINE
from simplenn_jax.data.readers.parts import part_named
from simplenn_jax.data.readers.raw import Choices, text_lines

# A line's number, and its cells.
Row = tuple[int, list[str]]

_LOOKED_AT = 20
_LABELS = ("labels", "class", "category", "target", "y")
_SPLITS = ("usage", "split", "set", "subset", "part", "partition")


def is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _split(path: Path) -> Iterator[Row]:
    lines = text_lines(path)
    start = list(itertools.islice(lines, _LOOKED_AT))
    sample = [line for line in start if line.strip()][-5:]
    # Decimal commas can match the count of the true separator, so commas come last.
    delimiter = max("\t;|,", key=lambda mark: 2 * "".join(start).count(mark) / (3 if mark == "," else 1))
    delimiter = delimiter if sum(delimiter in line for line in sample) * 2 >= len(sample) else " "
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    texts = (line.lstrip(" ") for line in itertools.chain(start, lines))
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield reader.line_num, cells


def rows_of(path: Path) -> Iterator[Row]:
    """From the table's first row on. Comments and titles come before it, and are much narrower."""
    rows = _split(path)
    start = list(itertools.islice(rows, _LOOKED_AT))
    plain = [len(cells) for _, cells in start if not cells[0].startswith("#")]
    width = max(statistics.median_high(plain or [0]), 2)
    begun = itertools.dropwhile(lambda row: row[1][0].startswith("#") or 2 * len(row[1]) <= width, start)
    table = list(begun)
    # NumPy writes its header as a comment.
    for number, (first, *rest) in start[: len(start) - len(table)][-1:] if table else ():
        names = [first.lstrip("# "), *rest][first == "#" :]
        if len(names) == len(table[0][1]) and sum(map(is_number, table[0][1])) * 2 > len(names):
            table.insert(0, (number, names))
    return itertools.chain(table, rows)


def _places(names: Sequence[str] | None, wanted: Sequence[str]) -> list[int]:
    return [i for i, name in enumerate(names or ()) if name.strip().casefold() in wanted]


def label_column(names: list[str] | None, width: int, choices: Choices, required: bool) -> int | None:
    wanted = str(choices.label_column or "label").strip().casefold()
    matches = _places(names, [wanted]) or ([] if choices.label_column else _places(names, _LABELS))
    if len(matches) == 1:
        return matches[0]
    places = {"first": 0, "last": width - 1, "-1": width - 1} | {str(i): i for i in range(width)}
    if wanted in places:
        return places[wanted]
    if not matches and not required and choices.label_column is None:
        return None
    candidates = ", ".join(map(repr, [*names[:2], *names[2:][-1:]])) + " and so on, " if names else ""
    raise InputError(
        f"{len(matches) or 'no'} columns are named {wanted!r}; choose the label with --label_column: "
        f"{candidates}first, last, or a number from 0"
    )


def is_index(name: str) -> bool:
    """Whether a column numbers the rows, as pandas and Kaggle write it."""
    return re.fullmatch(r"|id|index|unnamed: \d+(\.\d+)?", name.strip().casefold()) is not None


def split_column(names: list[str] | None, first: list[str]) -> int | None:
    """The column that says to which part each row belongs."""
    return next((i for i in _places(names, _SPLITS) if i < len(first) and part_named(first[i])), None)


def part_of(row: Row, column: int | None) -> str | None:
    number, cells = row
    if column is not None and part_named("".join(cells[column:][:1])) is None:
        raise InputError(f"line {number}: the part {''.join(cells[column:][:1])!r} is not train, val or test")
    return None if column is None else part_named(cells[column])


def label_of(row: Row, column: int) -> str:
    if not (label := "".join(row[1][column:][:1]).strip()):
        raise InputError(f"line {row[0]} has no label")
    return label
