"""A text table as rows of cells."""

import collections
import csv
import itertools
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from simplenn_jax.base.errors import InputError
from simplenn_jax.data.limits import MAX_LINE
from simplenn_jax.data.readers.raw import text_lines

_LOOKED_AT = 20


class Row(NamedTuple):
    line: int
    cells: list[str]

    def at(self, column: int) -> str:
        """Empty beyond the row's end, where spreadsheets leave cells out."""
        return self.cells[column].strip() if column < len(self.cells) else ""


def delimiter_of(path: Path) -> str:
    start = list(itertools.islice(text_lines(path), _LOOKED_AT))
    sample = [line for line in start if line.strip()][-5:]

    def regularity(mark: str) -> tuple[int, float]:
        """The most lines that it cuts into equally many cells, and how often it occurs."""
        counts = collections.Counter(re.sub(r'"[^"]*"', "", line).count(mark) for line in start)
        # Decimal commas can match the count of the true separator, so commas weigh less.
        weight = sum(count * lines for count, lines in counts.items()) / (1.5 if mark == "," else 1)
        return max((lines for count, lines in counts.items() if count), default=0), weight

    delimiter = max("\t;|,", key=regularity)
    return delimiter if sum(delimiter in line for line in sample) * 2 >= len(sample) else " "


def all_rows(path: Path) -> Iterator[Row]:
    """Every row that is not empty."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    texts = (line.lstrip(" ") for line in text_lines(path))
    reader = csv.reader(texts, delimiter=delimiter_of(path), skipinitialspace=True)
    for cells in reader:
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield Row(reader.line_num, cells)


def wide_rows(path: Path) -> Iterator[Row]:
    """From the first row of a table of pixels on. Comments and titles before it are much narrower."""
    rows = all_rows(path)
    start = list(itertools.islice(rows, _LOOKED_AT))
    plain = [len(row.cells) for row in start if not row.cells[0].startswith("#")]
    width = max(statistics.median_high(plain or [0]), 2)
    table = list(
        itertools.dropwhile(lambda row: row.cells[0][:1] == "#" or 2 * len(row.cells) <= width, start)
    )
    # NumPy writes its header as a comment.
    for line, (first, *rest) in start[: len(start) - len(table)][-1:] if table else ():
        names = [first.lstrip("# "), *rest][first == "#" :]
        if len(names) == len(table[0].cells) and sum(map(is_number, table[0].cells)) * 2 > len(names):
            table.insert(0, Row(line, names))
    return itertools.chain(table, rows)


def is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return "_" not in cell


class Thousands:
    """Watches for a mark that may group thousands, until some cell shows that it is a decimal mark."""

    def __init__(self, delimiter: str) -> None:
        self._doubtful: dict[str, tuple[int, str] | None] = dict.fromkeys(",." if delimiter == ";" else ",")

    def see(self, texts: list[str], line: int) -> None:
        for mark in [mark for mark in self._doubtful if mark in "".join(texts)]:
            marked = [text.strip() for text in texts if mark in text]
            if all(re.fullmatch(rf"-?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}", text) for text in marked):
                self._doubtful[mark] = self._doubtful[mark] or (line, marked[0])
            else:
                del self._doubtful[mark]

    def check(self) -> None:
        for line, text in filter(None, self._doubtful.values()):
            raise InputError(
                f"line {line}: {text!r} may be {text[:-4]}{text[-3:]} or a number with three decimals; "
                "save the table without separators of thousands, or with another number of decimals"
            )
