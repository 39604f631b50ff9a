"""Which files of a folder are images, and what their places say about their parts and classes."""

import collections
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from simplenn_jax.base.errors import InputError, notice, warn
from simplenn_jax.data.limits import MAX_FILES
from simplenn_jax.data.readers.decoding import is_picture
from simplenn_jax.data.readers.parts import ANY_PART, PARTS, part_named
from simplenn_jax.data.readers.raw import is_visible

# A file's path below the folder, as its names.
Place = tuple[str, ...]

_TABLES = (".csv", ".tsv")
# Files that are commonly kept beside images, and are none.
_COMPANIONS = (
    *_TABLES,
    ".txt",
    ".md",
    ".json",
    ".xml",
    ".yaml",
    ".yml",
    ".db",
    ".ini",
    ".py",
    ".ipynb",
    ".html",
)


class Contents(NamedTuple):
    images: list[Place]
    tables: list[Place]
    skipped: list[Place]


def _walk(folder: Path, place: Place = (), above: tuple[Path, ...] = ()) -> Iterator[Place]:
    real = folder.resolve()
    if any(ancestor.is_relative_to(real) for ancestor in above):
        notice(f"the link {'/'.join(place)} leads back to a folder that holds it, and is not followed")
        return
    for entry in (entry for entry in os.scandir(folder) if is_visible(entry.name)):
        if os.path.isdir(entry):
            yield from _walk(folder / entry.name, (*place, entry.name), (*above, real))
        else:
            yield (*place, entry.name)


def contents_of(root: Path) -> Contents:
    found = Contents([], [], [])
    for count, place in enumerate(_walk(root), 1):
        if count > MAX_FILES:
            raise InputError(f"it holds more than the limit of {MAX_FILES} files")
        suffix = Path(place[-1]).suffix.lower()
        is_image = suffix not in _COMPANIONS and is_picture(root.joinpath(*place))
        (found.images if is_image else found.tables if suffix in _TABLES else found.skipped).append(place)
    return Contents(*map(sorted, found))


def tell_skipped(skipped: Sequence[Place]) -> None:
    doubtful = [place for place in skipped if Path(place[-1]).suffix.lower() not in _COMPANIONS]
    if skipped:
        kinds = collections.Counter(Path(place[-1]).suffix.lower() or "without a suffix" for place in skipped)
        counted = ", ".join(f"{count} {suffix}" for suffix, count in kinds.most_common(5))
        (warn if doubtful else notice)(
            f"{len(skipped)} files are no images that can be read, and are skipped ({counted}), "
            f"such as {'/'.join((doubtful or skipped)[0])}"
        )


def _natural(text: str) -> list[str | int]:
    """Sorts 2.png before 10.png."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", text))]


def in_order(places: Sequence[Place]) -> list[Place]:
    """In the order of their names where those are unique, and else folder by folder."""
    ordered = sorted(places, key=lambda place: _natural("/".join(place)))
    if len({place[-1] for place in ordered}) == len(ordered):
        ordered.sort(key=lambda place: _natural(place[-1]))
    return ordered


def _by_folder(places: Sequence[Place], depth: int) -> tuple[dict[str, list[Place]], int]:
    """Grouped by the folder at `depth`, or below any that only wrap the rest. Loose files are under ""."""
    while len({place[depth] for place in places}) == 1 and all(len(place) > depth + 2 for place in places):
        depth += 1
    groups = collections.defaultdict(list)
    for place in places:
        groups[place[depth] if len(place) > depth + 1 else ""].append(place)
    return groups, depth


def by_part(places: Sequence[Place]) -> tuple[dict[str, list[Place]], int]:
    """The images of each part, and the depth at which their classes may begin."""
    groups, depth = _by_folder(places, 0)
    named = {part: [name for name in groups if part_named(name) == part] for part in PARTS}
    plain = {
        part: [name for name in names if re.fullmatch(ANY_PART, name.lower())]
        for part, names in named.items()
    }
    chosen = {part: plain[part] or names for part, names in named.items() if names}
    # A folder of trains may be a class beside the buses.
    nested = any(len(place) > depth + 2 for name in chosen.get("train", ()) for place in groups[name])
    only_parts = len(chosen) > 1 and all(part_named(name) for name in groups if name)
    if not (only_parts or (nested and (plain["train"] or len(chosen) > 1))):
        return {"train": list(places)}, 0
    if "train" not in chosen or any(len(names) > 1 for names in chosen.values()):
        found = ", ".join(sorted(filter(None, groups)))
        raise InputError(f"cannot tell the parts among its folders {found}; give one of them")
    if unused := sorted(set(groups) - {names[0] for names in chosen.values()}):
        read = ", ".join(names[0] for names in chosen.values())
        warn(
            f"only the folders {read} are read, "
            f"and not {', '.join(name or 'the images beside them' for name in unused)}"
        )
    return {part: groups[names[0]] for part, names in chosen.items()}, depth + 1


def by_class(places: Sequence[Place], depth: int) -> dict[Place, str] | None:
    """Each image's class; None if none is in a folder of its own class."""
    groups, depth = _by_folder(places, depth)
    if list(groups) == [""]:
        return None
    if "" in groups:
        raise no_class(groups[""][0])
    inner = {
        frozenset(p[depth + 1] if len(p) > depth + 2 else "" for p in group) for group in groups.values()
    }
    if len(groups) > 1 and len(inner) == 1 and len(shared := next(iter(inner)) - {""}) > 1:
        warn(
            f"the classes are taken to be {', '.join(sorted(groups)[:5])}, although each has the folders "
            f"{', '.join(sorted(shared)[:5])}; if those are the classes, give one of the outer folders"
        )
    return {place: name for name, group in groups.items() for place in group}


def no_class(place: Place) -> InputError:
    return InputError(
        f"{'/'.join(place)} has no class; put each image in a folder named after its class, or list the "
        "files and their labels in a CSV file beside them"
    )
