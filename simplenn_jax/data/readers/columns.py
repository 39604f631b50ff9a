"""Which of a table's columns hold the labels, the parts and the groups."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from simplenn_jax.base.errors import InputError, notice, warn
from simplenn_jax.data.readers.cells import Row
from simplenn_jax.data.readers.parts import part_named
from simplenn_jax.data.readers.raw import Choices

NONE = "none"
_CLASS_NAMES = ("label", "labels", "class", "category")
_LABEL_NAMES = (*_CLASS_NAMES, "target", "y")
_SPLIT_NAMES = ("usage", "split", "set", "subset", "part", "partition")
# In the order of preference. The second kind may as well name a class, and so needs a suffix such as _id.
_GROUP_NAMES = ("patient", "subject", "participant", "donor", "group")
_NUMBERED_NAMES = (
    "person",
    "individual",
    "animal",
    "writer",
    "case",
    "specimen",
    "lesion",
    "study",
    "slide",
    "video",
    "session",
)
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

    def group_columns(self) -> list[int]:
        """Those that are named like a group, the widest kind first."""
        suffix = r"[ _.-]?(id|uid|no|nr|num|number|code)"
        patterns = [f"{name}({suffix}|[ _-]?name)?" for name in _GROUP_NAMES]
        patterns += [f"{name}{suffix}" for name in _NUMBERED_NAMES]
        names = [name.strip().casefold() for name in self.names or ()]
        return [i for pattern in patterns for i, name in enumerate(names) if re.fullmatch(pattern, name)]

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


def group_column(header: Header, free: Sequence[int], choices: Choices) -> int | None:
    """The one that `--split_by` names; or else among the `free` ones, that which is named like a group."""
    if choices.split_by is not None:
        return None if choices.split_by.casefold() == NONE else header.place_of(choices.split_by)
    return next((i for i in header.group_columns() if i in free), None)


def groups_of(
    header: Header, column: int | None, rows: Sequence[Row], labels: Sequence[object], choices: Choices
) -> list[str] | None:
    """None also where a column that was not asked for has a single group, or one for each class."""
    if column is None:
        return None
    name, groups = header.name(column), [row.at(column) for row in rows]
    if not choices.trains:
        return groups
    distinct = set(groups) - {""}
    # A class must stand on both sides of a split. A number, or a set of tags, may well belong to one group.
    has_classes = all(isinstance(label, str) for label in labels)
    follow_labels = len(set(zip(groups, labels, strict=True))) == len(set(labels))
    are_classes = has_classes and follow_labels and len(distinct) < len(rows)
    if len(distinct) < 2 or are_classes:
        cause = "it has one value for each class" if len(distinct) > 1 else "it has fewer than two values"
        if choices.split_by is not None:
            raise InputError(f"no split can keep to the column {name!r} (--split_by), because {cause}")
        notice(f"splits do not keep to the column {name!r}, because {cause}")
        return None
    if "" in groups:
        warn(
            f"{groups.count('')} rows have no {name!r}, such as line {rows[groups.index('')].line}; "
            "each counts as a group of its own"
        )
    if choices.split_by is None:
        notice(
            f"images that share their {name!r} stay on one side of every split; "
            f"--split_by {NONE} turns that off"
        )
    return groups
