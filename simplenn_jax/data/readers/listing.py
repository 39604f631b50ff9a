"""Labels from a table that lists image files."""

import itertools
import os
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from simplenn_jax.base.errors import InputError, naming
from simplenn_jax.data.readers import cells
from simplenn_jax.data.readers.folders import Place
from simplenn_jax.data.readers.parts import part_named
from simplenn_jax.data.readers.raw import Choices

_LOOKED_AT = 50


class Entry(NamedTuple):
    label: str | None
    part: str | None


class _Finder:
    """A table may name a file by any end of its path, with or without its suffix, or by a longer path."""

    def __init__(self, places: Sequence[Place]) -> None:
        self._places: dict[Place, Place | None] = {}
        for place in places:
            *folders, file = (unicodedata.normalize("NFC", name) for name in place)
            for name in {file, os.path.splitext(file)[0]}:
                for key in ((*folders[start:], name) for start in range(len(place))):
                    self._places[key] = None if key in self._places else place

    def __call__(self, cell: str) -> Place | None:
        names = PureWindowsPath(unicodedata.normalize("NFC", cell.strip())).parts  # Both kinds of slash.
        return next(filter(None, (self._places.get(names[start:]) for start in range(len(names)))), None)


def _entries(table: Path, scopes: Sequence[Sequence[Place]], choices: Choices) -> dict[Place, Entry]:
    rows = cells.rows_of(table)
    start = list(itertools.islice(rows, _LOOKED_AT))
    width = len(start[0][1]) if start else 0

    def found(candidate: tuple[_Finder, int]) -> int:
        find, column = candidate
        return len({find(texts[column]) for _, texts in start if column < len(texts)} - {None})

    best = max(
        itertools.product(map(_Finder, scopes), range(min(width, _LOOKED_AT))), key=found, default=None
    )
    if best is None or 2 * found(best) < len(start) - 1 or not found(best):
        return {}
    find, files = best
    names = None if find(start[0][1][files]) else start[0][1]
    split = cells.split_column(names, start[-1][1])
    others = [i for i in range(width) if i not in (files, split) and not (names and cells.is_index(names[i]))]
    label = cells.label_column(names, width, choices, len(others) > 1 and choices.labelled)
    label = others[0] if label is None and len(others) == 1 else label
    entries: dict[Place, Entry] = {}
    for row in itertools.chain(start[bool(names) :], rows):
        name = "".join(row[1][files:][:1])
        if (place := find(name)) is None:
            raise InputError(f"line {row[0]} names {name!r}, which is not one image of the folder")
        entry = Entry(None if label is None else cells.label_of(row, label), cells.part_of(row, split))
        if entries.setdefault(place, entry) != entry:
            raise InputError(f"line {row[0]} lists {name!r} again, with another label or part")
    return entries


def listed(
    root: Path, tables: Sequence[Place], parts: Mapping[str, Sequence[Place]], choices: Choices
) -> dict[Place, Entry]:
    """What the `tables` say about the images of `parts`. A table's name may tell its part."""
    entries: dict[Place, Entry] = {}
    for table in (table for table in tables if "submission" not in table[-1].lower()):
        part = next(filter(None, map(part_named, reversed(table))), None)
        scopes = [parts.get(part or "train", ()), [place for places in parts.values() for place in places]]
        with naming("/".join(table)):
            for place, (label, own_part) in _entries(root.joinpath(*table), scopes, choices).items():
                if entries.setdefault(place, Entry(label, own_part or part)).label != label:
                    raise InputError(
                        f"another table gives {place[-1]} another label; give one of them as DATA"
                    )
    return entries


def lists_files(table: Path) -> bool:
    """Whether a table is too narrow to hold pixels, and has a column of names."""
    start = [texts for _, texts in itertools.islice(cells.rows_of(table), 2)]
    return (
        bool(start)
        and len(start[-1]) < 10
        and any(Path(text.strip()).suffix[1:].isalpha() for text in start[-1])
    )
