"""The parts and labels of a folder's images, from their places and from every table that is found."""

import collections
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from simplenn_jax.base.errors import InputError, naming, notice, warn
from simplenn_jax.data.kinds import CLASSIFICATION, Labels
from simplenn_jax.data.readers import cells, folders, listing
from simplenn_jax.data.readers.columns import NONE
from simplenn_jax.data.readers.file_column import Finder
from simplenn_jax.data.readers.folders import Contents, Home, Place
from simplenn_jax.data.readers.listing import Entry, Images, Listing
from simplenn_jax.data.readers.raw import Choices
from simplenn_jax.data.readers.targets import Label, stacked


class Part(NamedTuple):
    places: list[Place]
    labels: Labels | None
    groups: list[str] | None = None


def _tables(root: Path, contents: Contents, choices: Choices) -> dict[Place, Path]:
    """The one that was given, or all but a contest's sample answers and the notes on single images."""
    if choices.table == NONE:
        return {}
    if choices.table is not None:
        given = Path(choices.table).expanduser()
        file = given.absolute() if given.is_file() else root / given
        return {file.relative_to(root).parts if file.is_relative_to(root) else (file.name,): file}
    stems = {os.path.splitext(place[-1])[0] for place in contents.images}
    return {
        place: root.joinpath(*place)
        for place in contents.tables
        if "submission" not in place[-1].lower() and os.path.splitext(place[-1])[0] not in stems
    }


def _has_a_row_per_image(file: Path, homes: Mapping[Place, Home]) -> bool:
    sizes = {len(homes), *collections.Counter(home.part for home in homes.values()).values()}
    rows = list(itertools.islice(cells.all_rows(file), len(homes) + 2))
    is_regular = len({len(row.cells) for row in rows[1:]}) == 1
    classes = {home.folders[:1] for home in homes.values()}
    return is_regular and len(rows) > len(classes) + 2 and bool(sizes & {len(rows), len(rows) - 1})


def _listings(tables: Mapping[Place, Path], images: Images, choices: Choices) -> dict[Place, Listing]:
    listings, unread = {}, []
    for place, file in tables.items():
        with naming("/".join(place)):
            try:
                found = listing.read(file, place, images, choices)
            except UnicodeDecodeError:
                if place[-1].lower().startswith(("readme", "licen")):
                    continue
                raise
        if found is not None:
            listings[place] = found
        elif choices.table is not None:
            raise InputError(f"{place[-1]} has no column that names the images; choose it with --file_column")
        elif _has_a_row_per_image(file, images.homes) and not choices.is_for_a_model:
            unread.append("/".join(place))
    if unread:
        others = "".join(f", which {'/'.join(place)} does" for place in list(listings)[:1])
        raise InputError(
            f"{' and '.join(unread)}: there is a row for each image, so it may hold labels or parts, but no "
            f"column names the files{others}; put the names, labels and parts in one table, or give "
            f"--table {NONE} if the folders alone count"
        )
    return listings


def _merged(listings: Mapping[Place, Listing], homes: Mapping[Place, Home]) -> dict[Place, Entry]:
    """Where a table only repeats the class folders, its labels become their names."""
    entries: dict[Place, Entry] = {}
    for table, (own, repeats_folders) in listings.items():
        pairs = ((own[place].label, homes[place].folders) for place in own if repeats_folders)
        names = {label: path[0] for label, path in pairs if label and path}
        for place, entry in own.items():
            new = entry._replace(label=names.get(entry.label or "", entry.label))
            old = entries.get(place, new)
            for field, before, now in zip(Entry._fields, old, new, strict=True):
                if before and now and before != now:
                    raise InputError(
                        f"{'/'.join(table)} gives {place[-1]} the {field} {now!r}, "
                        f"and another table {before!r}; choose one table with --table"
                    )
            entries[place] = Entry(old.label or new.label, old.part or new.part, old.group or new.group)
    return entries


def _members(
    homes: Mapping[Place, Home], entries: Mapping[Place, Entry], folders_count: bool
) -> dict[str, list[Place]]:
    """Once a table makes up a part, or labels it unlike its folders, the part's other images are left out."""
    members = collections.defaultdict(list)
    listed = set()
    for place, (label, part, _) in entries.items():
        members[part or homes[place].part].append(place)
        if part or (label and not (folders_count and homes[place].folders[:1] == (label,))):
            listed.add(part or homes[place].part)
    others = [place for place in homes if place not in entries]
    if left_out := [place for place in others if homes[place].part in listed]:
        warn(f"{len(left_out)} images are in no table, and are skipped, such as {'/'.join(left_out[0])}")
    for place in (place for place in others if homes[place].part not in listed):
        members[homes[place].part].append(place)
    return {part: folders.in_order(places) for part, places in members.items()}


def _from_folders(
    places: Sequence[Place], images: Images, part: str, choices: Choices
) -> dict[Place, str] | None:
    paths = {place: images.homes[place].folders for place in places}
    tops = {path[:1] for path in paths.values()}
    # A test part is often one folder, named "unknown" or "images".
    is_aside = part != "train" and images.classes and not images.homes[places[0]].class_among(images.classes)
    if tops == {()} or (len(tops) == 1 and is_aside):
        return None
    try:
        return folders.classes_of(paths, [name for name in choices.label_column if name in ("first", "last")])
    except InputError as doubt:
        if not choices.is_for_a_model:
            raise
        notice(f"the folders are not taken for classes: {str(doubt).partition(';')[0]}")
        return None


def _check_flags_were_used(entries: Mapping[Place, Entry], choices: Choices) -> None:
    """Test data, and data for a model, may be laid out in another way than the training data was."""
    is_used = {
        "file_column": bool(entries),
        "split_column": any(entry.part for entry in entries.values()),
        "split_by": any(entry.group for entry in entries.values()),
        "label_column": any(entry.label for entry in entries.values()),
    }
    for flag, used in is_used.items():
        given = getattr(choices, flag)
        names = set(given if isinstance(given, tuple) else [given]) - {None, NONE, "first", "last"}
        if names and not used and choices.like.storage is None:
            raise InputError(f"no table that lists its images has the column {min(names)!r} (--{flag})")


def _typed(labels: Sequence[Label], has_folder_names: bool) -> Labels:
    """A folder named 01 keeps its name."""
    found = stacked(labels)
    if found.task != CLASSIFICATION or not has_folder_names:
        return found
    are_numbers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", str(name)) for name in labels)
    return found if are_numbers else found._replace(values=np.array(labels, str))


def parts_of(root: Path, contents: Contents, choices: Choices) -> dict[str, Part]:
    homes = folders.homes_of(contents.images)
    classes = {home.folders[0] for home in homes.values() if home.part == "train" and home.folders}
    images = Images(homes, classes if len(classes) > 1 else set(), Finder(list(homes)))
    listings = _listings(_tables(root, contents, choices), images, choices)
    folders.tell_skipped([*contents.skipped, *(place for place in contents.tables if place not in listings)])
    entries = _merged(listings, homes)
    _check_flags_were_used(entries, choices)
    members = _members(homes, entries, folders_count=choices.table is None)

    labels: dict[Place, Label] = {place: entry.label for place, entry in entries.items() if entry.label}
    has_folder_names = any(found.repeats_folders for found in listings.values())
    for part, places in members.items():
        unlabelled = [place for place in places if place not in labels]
        # Where a table labels the training part, one folder of other images says nothing of their class.
        is_bare = labels and not images.classes and len({homes[place].folders for place in unlabelled}) == 1
        if unlabelled and not is_bare and (found := _from_folders(unlabelled, images, part, choices)):
            labels |= found
            has_folder_names = True
    typed = _typed(list(labels.values()), has_folder_names)
    rows = {place: row for row, place in enumerate(labels)}

    def part_of(places: list[Place]) -> Part:
        is_labelled = all(place in rows for place in places)
        own = typed._replace(values=typed.values[[rows[place] for place in places]]) if is_labelled else None
        groups = [(entries[place].group if place in entries else None) or "" for place in places]
        return Part(places, own, groups if any(groups) else None)

    return {part: part_of(places) for part, places in members.items()}
