"""Which of a table's columns hold the labels and the parts."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from simplenn_jax.base.errors import InputError
from simplenn_jax.data.readers.cells import Row
from simplenn_jax.data.readers.parts import part_named

NONE = "none"
_CLASS_NAMES = ("label", "labels", "class", "category")
_LABEL_NAMES = (*_CLASS_NAMES, "target", "y")
_SPLIT_NAMES = ("usage", "split", "set", "subset", "part", "partition")
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def truth_of(cell: str) -> bool | None:
    return _TRUTH.get(re.sub(r"[.,]0+$", "", cell).casefold())


class Header(NamedTuple):
    names: list[str] | None
    width: int

    def name(self, column: int) -> str:
        """As `--label_column` takes it: its name, or else its number."""
        name = self.names[column].strip() if self.names and column < len(self.names) else ""
        return name or str(column)

    def named(self, *wanted: str) -> list[int]:
        return [i for i, name in enumerate(self.names or ()) if name.strip().casefold() in wanted]

    def place_of(self, wanted: str) -> int | None:
        """The column that a flag's value names, if this table has it."""
        wanted = wanted.strip().casefold()
        if len(matches := self.named(wanted)) > 1:
            raise InputError(f"{len(matches)} columns are named {wanted!r}; give its number from 0 instead")
        if matches:
            return matches[0]
        ends = {"first": 0, "last": self.width - 1, "-1": self.width - 1}
        return int(wanted) if wanted.isdecimal() and int(wanted) < self.width else ends.get(wanted)

    def is_index(self, column: int) -> bool:
        """Whether its name says that it numbers the rows, as pandas and Kaggle write it."""
        if self.names is None or column >= len(self.names):
            return False
        name = self.names[column].strip().casefold()
        return re.fullmatch(r"|id|index|unnamed: \d+(\.\d+)?", name) is not None

    def label_columns(self) -> list[int]:
        """Those that are named as labels are. Beside an x, a y is a coordinate."""
        names = [name for name in _LABEL_NAMES if name != "y" or not self.named("x")]
        return self.named("label") or self.named(*names)

    def says_classes(self, column: int) -> bool:
        return column in self.named(*_CLASS_NAMES)


class SplitColumn(NamedTuple):
    column: int
    marked: str | None  # The part that a true cell stands for, in a column such as `is_valid`.

    def part_of(self, row: Row) -> str:
        cell = row.at(self.column)
        if self.marked and (is_marked := truth_of(cell)) is not None:
            unmarked = "test" if self.marked == "train" else "train"
            return self.marked if is_marked else unmarked
        if (part := part_named(cell)) is None:
            raise InputError(
                f"line {row.line}: the part {cell!r} is not train, val or test; write one of those, "
                f"or give --split_column {NONE} if that column holds no parts"
            )
        return part


def _holds_parts(header: Header, column: int, cells: Sequence[str]) -> bool:
    """By its cells or its name. One part among other words is no sign, since trains may be a class."""
    distinct = set(cells)
    if all(truth_of(cell) is not None for cell in distinct) and part_named(header.name(column)):
        return True
    if column in header.named(*_SPLIT_NAMES[:2], "partition"):
        return True
    parts = [part_named(cell) for cell in distinct]
    is_few_words = len(distinct) <= 6 and not any(re.search(r"[./\\]", cell) for cell in distinct)
    if column in header.named(*_SPLIT_NAMES):
        return any(parts)
    return is_few_words and (all(parts) or len(set(parts) - {None}) > 1)


def split_column(
    header: Header, rows: Sequence[Row], free: Sequence[int], wanted: str | None
) -> SplitColumn | None:
    """The one among the `free` columns that says to which part each row belongs."""
    if wanted is None:
        found = [i for i in free if rows and _holds_parts(header, i, [row.at(i) for row in rows])]
    else:
        found = [place for place in [header.place_of(wanted)] if place is not None]
    if len(found) > 1:
        names = " and ".join(repr(header.name(i)) for i in found)
        raise InputError(f"the columns {names} hold parts; choose one with --split_column")
    return SplitColumn(found[0], part_named(header.name(found[0]))) if found else None


def label_of(header: Header, row: Row, columns: Sequence[int]) -> str:
    """The cell of one column; or among several of 0 and 1, the name of the one that is set, if any."""
    if len(columns) == 1 or not any(map(row.at, columns)):
        return row.at(columns[0])
    marks = [truth_of(row.at(column) or "0") for column in columns]
    if None in marks:
        name = header.name(columns[marks.index(None)])
        raise InputError(f"line {row.line}: several label columns must hold 0 and 1, but {name!r} does not")
    if sum(map(bool, marks)) != 1:
        raise InputError(
            f"line {row.line} has {sum(map(bool, marks))} labels among its columns of 0 and 1, but an image "
            "can have only one class so far; to learn one of the columns, name it with --label_column"
        )
    place = marks.index(True)
    return header.name(columns[place]) if header.names else str(place)
