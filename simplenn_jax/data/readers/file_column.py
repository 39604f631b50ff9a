"""Finding the column of a table that names image files, and the files that its cells name."""

import collections
import functools
import os
import re
import unicodedata
from collections.abc import Sequence

from simplenn_jax.base.errors import InputError
from simplenn_jax.data.readers.cells import Row
from simplenn_jax.data.readers.columns import Header
from simplenn_jax.data.readers.decoding import SUFFIXES
from simplenn_jax.data.readers.folders import Place

# A header and some titles may stand above the first row that names a file.
_ROWS_ABOVE = 3


def is_file_name(cell: str) -> bool:
    return os.path.splitext(cell.strip())[1].lower() in SUFFIXES


class Finder:
    """A cell may name a file by any end of its path, with or without its suffix, or by a longer path."""

    def __init__(self, places: Sequence[Place]) -> None:
        self._places = places

    @functools.cached_property
    def _by_ending(self) -> dict[Place, list[Place]]:
        found = collections.defaultdict(list)
        for place in self._places:
            *folders, file = (_loosely(name) for name in place)
            for name in {file, os.path.splitext(file)[0]}:
                for start in range(len(place)):
                    found[*folders[start:], name].append(place)
        return dict(found)

    def __call__(self, cell: str) -> list[Place]:
        """Those that fit best. Letter case counts only between files that differ in nothing else."""
        names = tuple(name for name in re.split(r"[/\\]|\?\w+=", _loosely(cell)) if name not in ("", "."))
        endings = (names[start:] for start in range(len(names)))
        found = next(filter(None, map(self._by_ending.get, endings)), [])
        if len(found) < 2:
            return found
        name = re.split(r"[/\\]", cell)[-1]
        return [place for place in found if name in (place[-1], os.path.splitext(place[-1])[0])] or found


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def counts_rows(cells: Sequence[str]) -> bool:
    numbers = [cell for cell in cells if cell.isdecimal()]
    return len(numbers) > 2 and any(numbers == [str(i + k) for i in range(len(numbers))] for k in (0, 1))


def with_names_whole(row: Row, find: Finder) -> Row:
    """Where spaces separate the cells, the pieces of a file's name are joined again."""
    for end in (place + 1 for place, cell in enumerate(row.cells) if is_file_name(cell)):
        for start in reversed(range(end)):
            if find(name := " ".join(row.cells[start:end])):
                return Row(row.line, [*row.cells[:start], name, *row.cells[end:]])
    return row


def _chosen(rows: Sequence[Row], wanted: str) -> int | None:
    headers = [Header(row.cells, len(rows[-1].cells)) for row in rows]
    named = [header for header in headers if header.named(wanted.strip().casefold())]
    return (named or [Header(None, len(rows[-1].cells))])[0].place_of(wanted)


def file_column(rows: Sequence[Row], find: Finder, wanted: str | None) -> int | None:
    """By the cells of the first `rows`. Whole names come before stems, and those before row numbers."""
    if wanted is not None:
        return _chosen(rows, wanted)
    cells = {i: [row.at(i) for row in rows] for i in range(max(len(row.cells) for row in rows))}
    files = {i: [find(cell) for cell in column] for i, column in cells.items()}
    least = max(1, (len(rows) - _ROWS_ABOVE) / 2)
    naming = [i for i in cells if sum(map(is_file_name, cells[i])) >= least]
    fitting = [i for i in cells if len({tuple(found) for found in files[i] if found}) >= least]
    numbers = [i for i in fitting if sum(map(str.isdecimal, cells[i])) >= least]
    ranks = (
        [i for i in fitting if i in naming],
        [i for i in fitting if i not in numbers],
        naming,  # They name no file that is here, which the caller refuses.
        [i for i in numbers if not counts_rows(cells[i])],
        numbers,
    )
    if not any(ranks):
        return None
    first, *others = next(filter(None, ranks))
    for other in others:
        pairs = zip(files[first], files[other], strict=True)
        if any(one and two and set(one).isdisjoint(two) for one, two in pairs):
            raise InputError(
                f"its columns {first} and {other} (from 0) both name images; choose one with --file_column"
            )
    return first
