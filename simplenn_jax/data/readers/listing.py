"""A table or list that names image files: what each of its columns says about them."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from simplenn_jax.base.errors import InputError, notice
from simplenn_jax.data.kinds import CLASSIFICATION, MULTILABEL
from simplenn_jax.data.readers import cells, columns
from simplenn_jax.data.readers.cells import Row
from simplenn_jax.data.readers.columns import NONE, Header
from simplenn_jax.data.readers.file_column import (
    Finder,
    counts_rows,
    file_column,
    is_file_name,
    with_names_whole,
)
from simplenn_jax.data.readers.folders import Home, Place
from simplenn_jax.data.readers.parts import part_named
from simplenn_jax.data.readers.raw import Choices
from simplenn_jax.data.readers.targets import Label, class_of, labels_of

_LOOKED_AT = 60
# A table with this many numbers in a row holds pixels, even if it also says which file they came from.
_LEAST_PIXELS = 16


class Entry(NamedTuple):
    label: Label | None
    part: str | None
    group: str | None


class Listing(NamedTuple):
    entries: dict[Place, Entry]
    repeats_folders: bool  # Whether its labels say what the class folders say.


class Images(NamedTuple):
    """What is known of the images before any table is read."""

    homes: Mapping[Place, Home]
    classes: Collection[str]  # The class folders of the training part, if it has several.
    find: Finder


def lists_files(table: Path) -> bool:
    """Whether a table names files, and does not hold pixels."""
    for row in list(itertools.islice(cells.all_rows(table), _LOOKED_AT))[-1:]:
        values = [value for cell in row.cells for value in cell.strip("[]").replace(",", " ").split()]
        numbers = [value for value in values if cells.is_number(value)]
        has_pixels = len(numbers) >= _LEAST_PIXELS and sum(float(number) != 0 for number in numbers) > 1
        return any(map(is_file_name, row.cells)) and not has_pixels
    return False


def _gives_units(names: Row, below: Row, files: int) -> bool:
    """Whether `below` only adds to a full row of names, with nothing to say of the files."""
    return len(names.cells) >= len(below.cells) and all(names.cells) and not below.at(files)


def _below_header(rows: list[Row], files: int, find: Finder) -> tuple[Header, list[Row]]:
    """The body starts with the first row that names a file, even one that is missing."""
    has_numbers = rows[-1].at(files).isdecimal()

    def is_above(row: Row) -> bool:
        cell = row.at(files)
        return not (find(cell) or is_file_name(cell) or (has_numbers and cell.isdecimal()))

    above = list(itertools.takewhile(is_above, rows))
    body = [row for row in rows[len(above) :] if find(row.at(files)) or not row.cells[0].startswith("#")]
    if len(above) > 1 and _gives_units(above[-2], above[-1], files):
        above.pop()
    width = max((len(row.cells) for row in body), default=0)
    # A header may leave its last columns unnamed, but a title is much narrower than the rows.
    if not above or len(above[-1].cells) <= max(files, min((len(row.cells) for row in body), default=0) // 2):
        return Header(None, width), body
    first, *rest = above[-1].cells
    return Header([first.lstrip("# "), *rest], max(width, 1 + len(rest))), body


def _image_of(row: Row, files: int, part: str | None, folder: Place, images: Images) -> Place:
    """Among files of one name, that near the table, in the row's part, or in a folder that the row names."""
    name, found = row.at(files), images.find(row.at(files))
    if not found:
        raise InputError(f"line {row.line} names {name!r}, which matches no image file of the folder")
    if len(found) > 1:
        found = [place for place in found if images.homes[place].part == (part or "train")] or found
        found = [place for place in found if not set(place[:-1]).isdisjoint(row.cells)] or found
        found = [place for place in found if folder and place[:-1] == folder] or found
    if len(found) > 1:
        raise InputError(
            f"line {row.line} names {name!r}, which fits both {'/'.join(found[0])} and {'/'.join(found[1])}; "
            "give the folder and suffix in the table, or move away files that are no photos, such as masks"
        )
    return found[0]


def _agree(labels: Sequence[str], classes: Sequence[str]) -> bool:
    """Whether they group the images alike, and no label is the name of another class."""
    pairs = {(label, name) for label, name in zip(labels, classes, strict=True) if label and name}
    names = {name for _, name in pairs}
    is_one_to_one = len(pairs) == len(names) == len({label for label, _ in pairs})
    return is_one_to_one and not any(label != name and label in names for label, name in pairs)


def _candidates(header: Header, body: list[Row], free: list[int], task: str | None) -> list[list[int]]:
    """The columns, or the group of one-hot columns, that may hold the labels."""
    if named := [i for i in header.label_columns() if i in free]:
        return [[i] for i in named]
    values = {i: [row.at(i) for row in body] for i in free}
    free = [i for i in free if any(values[i]) and not header.is_index(i)]
    marks = [i for i in free if all(columns.truth_of(cell or "0") is not None for cell in values[i])]
    is_one_hot = all(sum(bool(columns.truth_of(row.at(i))) for i in marks) == 1 for row in body)
    if len(marks) > 1 and (is_one_hot or marks == free or task == MULTILABEL):
        return [marks]
    varying = [i for i in free if len(set(values[i])) > 1]
    return [[i] for i in varying or free]


def _label_columns(
    header: Header,
    body: list[Row],
    free: list[int],
    folders: list[str],
    known: Collection[str],
    choices: Choices,
) -> list[int]:
    """`folders` has each row's class folder, or "" where it is in none. `known` are all class folders."""
    if choices.label_column:
        places = [header.place_of(name) for name in choices.label_column]
        return [] if None in places else [place for place in places if place is not None]
    # A column that is named like a group holds the labels only where nothing else can.
    others = [i for i in free if i not in header.group_columns()]
    found = _candidates(header, body, others, choices.task)
    if not any(folders) and all(map(header.is_index, others)):
        found = _candidates(header, body, free, choices.task)
    is_named = bool(found) and found[0][0] in header.label_columns()

    def labels(group: list[int]) -> list[str]:
        return [class_of(header, row, group) for row in body]

    if any(folders) and choices.table is None and choices.task in (None, CLASSIFICATION):
        if agreeing := [group for group in found if _agree(labels(group), folders)]:
            return agreeing[0]
        found = [group for group in found if is_named or 1 < len(set(labels(group))) < len(body)]
        if found and not choices.is_for_a_model:
            flags = " ".join(f"--label_column {header.name(i)!r}" for i in found[0])
            raise InputError(
                f"its column {header.name(found[0][0])!r} looks like labels, but does not match the class "
                f"folders; take it with {flags}, or the folders with --label_column {NONE}"
            )
    if len(found) > 1:
        found = [group for group in found if set(labels(group)) <= {"", *known}] or found
        found = [group for group in found if not counts_rows(labels(group))] or found
    if len(found) > 1 and not choices.is_for_a_model:
        names = ", ".join(repr(header.name(group[0])) for group in found[:10])
        raise InputError(f"several columns may hold the labels; choose with --label_column: {names}")
    return found[0] if len(found) == 1 else []


def _is_numbered_aside(header: Header, body: list[Row], files: int, part: str | None, images: Images) -> bool:
    """Whether a column of row numbers fits the files' names by chance, as in a list of the classes."""
    if not counts_rows([row.at(files) for row in body]):
        return False
    if header.is_index(files) and header.name(files).casefold() != "id":
        for other in (i for i in range(header.width) if i != files and i not in header.label_columns()):
            values = {row.at(other) for row in body}
            if len(values) == len(body) and not any(map(cells.is_number, values)):
                raise InputError(
                    f"its row numbers fit the images' names, and its column {header.name(other)!r} does not; "
                    f"mend that column, or take the numbers with --file_column {files}"
                )
    return part is None and 2 * len(body) < sum(home.part == "train" for home in images.homes.values())


def _refuse_spilt_tags(header: Header, rows: Sequence[Row]) -> None:
    """Commas between tags need quotes, or else the later tags stand under no name."""
    named = len(header.names or ())
    if not named or len({len(row.cells) for row in rows}) == 1:
        return
    labels = {row.at(named - 1) for row in rows} - {""}
    if spilt := next((row for row in rows if row.at(named) in labels), None):
        raise InputError(
            f"line {spilt.line} has more cells than the header, and they look like further labels; "
            "put an image's tags in quotes, or separate them by another mark than the columns"
        )


def read(file: Path, place: Place, images: Images, choices: Choices) -> Listing | None:
    """None if no column names the images. The table's `place` may tell their part, as in val/labels.csv."""
    rows = cells.all_rows(file)
    if cells.delimiter_of(file) == " ":
        rows = (with_names_whole(row, images.find) for row in rows)
    start = list(itertools.islice(rows, _LOOKED_AT))
    if not start or (files := file_column(start, images.find, choices.file_column)) is None:
        return None
    header, body = _below_header([*start, *rows], files, images.find)
    own_part = next(filter(None, map(part_named, reversed(place))), None)
    if not body or (
        choices.file_column is None and _is_numbered_aside(header, body, files, own_part, images)
    ):
        return None
    if not choices.is_for_a_model:
        _refuse_spilt_tags(header, body)

    free = [i for i in range(header.width) if i != files and not is_file_name(body[0].at(i))]
    taken = {*header.label_columns(), *map(header.place_of, choices.label_column)}
    split = columns.split_column(header, body, [i for i in free if i not in taken], choices.split_column)
    free = [i for i in free if split is None or i != split.column]
    asked_group = columns.group_column(header, [], choices)
    parts = [split.part_of(row) if split else own_part for row in body]
    places = [_image_of(row, files, part, place[:-1], images) for row, part in zip(body, parts, strict=True)]
    folders = [images.homes[place].class_among(images.classes) for place in places]
    chosen = _label_columns(
        header, body, [i for i in free if i != asked_group], folders, images.classes, choices
    )
    texts = [class_of(header, row, chosen) if chosen else "" for row in body]
    repeats_folders = any(folders) and choices.task in (None, CLASSIFICATION) and _agree(texts, folders)
    as_read = choices._replace(task=CLASSIFICATION) if repeats_folders else choices
    labels = labels_of(header, body, parts, chosen, cells.delimiter_of(file), as_read)
    group = columns.group_column(header, [i for i in free if i not in chosen], choices)
    groups = columns.groups_of(header, group, body, labels if chosen else folders, choices)
    roles = {"files": [files], "labels": chosen, "parts": [split.column] if split else []}
    _tell_of(place, header, roles | {"groups": [group] if groups and group is not None else []})
    own = zip(labels, parts, groups or [""] * len(body), strict=True)
    entries = [Entry(label or None, part, group or None) for label, part, group in own]
    return Listing(_by_place(body, places, entries), repeats_folders)


def _by_place(body: list[Row], places: list[Place], entries: list[Entry]) -> dict[Place, Entry]:
    found: dict[Place, Entry] = {}
    for row, place, entry in zip(body, places, entries, strict=True):
        if found.setdefault(place, entry) != entry:
            raise InputError(
                f"line {row.line} lists {place[-1]!r} again, with another label, part or group; give each "
                "image one line, with any tags in one cell"
            )
    return found


def _tell_of(table: Place, header: Header, roles: Mapping[str, Sequence[int]]) -> None:
    unused = [i for i in range(header.width) if not any(i in used for used in roles.values())]
    told = [
        f"{role}: {', '.join(map(header.name, used[:10]))}"
        for role, used in (dict(roles) | {"not used": unused}).items()
        if used
    ]
    notice(f"the columns of {'/'.join(table)} are read as {'; '.join(told)}")
