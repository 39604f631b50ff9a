"""Which files of a folder are images, and what their places say about their parts and classes."""

import collections
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from simplenn_jax.base import written
from simplenn_jax.base.cache import cache_folder
from simplenn_jax.base.errors import InputError, notice, warn
from simplenn_jax.data.limits import MAX_FILES
from simplenn_jax.data.readers.decoding import is_picture
from simplenn_jax.data.readers.parts import ANY_PART, PARTS, part_named
from simplenn_jax.data.readers.raw import inner_suffix, is_visible

# A file's path below the folder, as its names.
Place = tuple[str, ...]

_TABLES = (".csv", ".tsv", ".txt", ".lst")
# Files that are commonly kept beside images, and are none.
_COMPANIONS = (*_TABLES, ".md", ".json", ".xml", ".yaml", ".yml", ".db", ".ini", ".py", ".ipynb", ".html")
_PHOTO_FOLDERS = {"images", "image", "imgs", "img", "photos", "jpegimages"}
_MASK_FOLDERS = {"masks", "mask", "annotations", "labels", "trimaps", "segmentations", "segmentationclass"}


class Contents(NamedTuple):
    images: list[Place]
    tables: list[Place]
    skipped: list[Place]


class Home(NamedTuple):
    """What an image's place says."""

    part: str
    folders: Place  # Those that name no part, and do not just wrap the rest.

    def class_among(self, classes: Collection[str]) -> str:
        return self.folders[0] if self.folders and self.folders[0] in classes else ""


def _walk(folder: Path, place: Place = (), above: tuple[Path, ...] = ()) -> Iterator[Place]:
    real = folder.resolve()
    if any(ancestor.is_relative_to(real) for ancestor in above):
        notice(f"the link {'/'.join(place)} leads back to a folder that holds it, and is not followed")
        return
    if place and (written.is_run_folder(folder) or real == cache_folder().resolve()):
        return
    for entry in (entry for entry in os.scandir(folder) if is_visible(entry.name)):
        if os.path.isdir(entry):
            yield from _walk(folder / entry.name, (*place, entry.name), (*above, real))
        elif not (entry.is_file() and written.kind_of(folder / entry.name)):
            yield (*place, entry.name)


def contents_of(root: Path) -> Contents:
    """Without anything that we wrote ourselves."""
    found = Contents([], [], [])
    for count, place in enumerate(_walk(root), 1):
        if count > MAX_FILES:
            raise InputError(f"it holds more than the limit of {MAX_FILES} files")
        suffix = inner_suffix(Path(place[-1]))
        is_image = suffix not in _COMPANIONS and is_picture(root.joinpath(*place))
        (found.images if is_image else found.tables if suffix in _TABLES else found.skipped).append(place)
    return Contents(*map(sorted, found))


def tell_skipped(skipped: Sequence[Place]) -> None:
    doubtful = [place for place in skipped if Path(place[-1]).suffix.lower() not in _COMPANIONS]
    if skipped:
        kinds = collections.Counter(Path(place[-1]).suffix.lower() or "without a suffix" for place in skipped)
        counted = ", ".join(f"{count} {suffix}" for suffix, count in kinds.most_common(5))
        (warn if doubtful else notice)(
            f"{len(skipped)} files are no images or lists of them, and are skipped ({counted}), "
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


def _unwrapped(folders: Mapping[Place, Place]) -> dict[Place, Place]:
    """Each image's folders, without the first ones if they only wrap further folders."""
    paths, depth = set(folders.values()), 0
    while all(len(path) > depth + 1 for path in paths) and len({path[depth] for path in paths}) == 1:
        depth += 1
    return {place: path[depth:] for place, path in folders.items()}


def _outer_parts(paths: Collection[Place]) -> dict[str, str]:
    """The part that each top folder stands for, if they are parts."""
    tops = {path[0] for path in paths if path}
    chosen = {}
    for part in PARTS:
        names = [name for name in tops if part_named(name) == part]
        chosen[part] = [name for name in names if re.fullmatch(ANY_PART, name.lower())] or names
    count = sum(map(bool, chosen.values()))
    # A folder of trains may be a class beside the buses.
    is_nested = any(len(path) > 1 and path[0] in chosen["train"] for path in paths)
    is_plain = any(re.fullmatch(ANY_PART, name.lower()) for name in chosen["train"])
    if not ((count > 1 and all(map(part_named, tops))) or (is_nested and (is_plain or count > 1))):
        return {}
    if not chosen["train"] or any(len(names) > 1 for names in chosen.values()):
        raise InputError(
            f"cannot tell the parts among its folders {', '.join(sorted(tops))}; give one of them"
        )
    parts = {names[0]: part for part, names in chosen.items() if names}
    if unused := sorted({path[0] if path else "the images beside them" for path in paths} - set(parts)):
        warn(f"only the folders {', '.join(parts)} are read, and not {', '.join(unused)}")
    return parts


def _inner_parts(paths: Collection[Place]) -> dict[str, str]:
    """The part that each folder inside the classes stands for, if they are parts."""
    parts = {name: part for path in paths for name in path[1:] if (part := part_named(name))}
    return parts if "train" in parts.values() and len(set(parts.values())) > 1 else {}


def homes_of(places: Sequence[Place]) -> dict[Place, Home]:
    """For the images that are read. Folders may name their parts outside their classes, or inside."""
    folders = _unwrapped({place: place[:-1] for place in places})
    paths = set(folders.values())
    outer = _outer_parts(paths)
    inner = {} if outer else _inner_parts(paths)
    members: dict[str, dict[Place, Place]] = collections.defaultdict(dict)
    for place, path in folders.items():
        if not outer:
            part = next((inner[name] for name in path[1:] if name in inner), "train")
            members[part][place] = (*path[:1], *(name for name in path[1:] if name not in inner))
        elif path and path[0] in outer:
            members[outer[path[0]]][place] = path[1:]
    return {
        place: Home(part, path) for part, own in members.items() for place, path in _unwrapped(own).items()
    }


def _refuse_doubtful(paths: Collection[Place]) -> None:
    outer = sorted({path[0] for path in paths})
    names = {name.lower() for name in outer}
    if names & _PHOTO_FOLDERS and names & _MASK_FOLDERS:
        raise InputError(
            f"its folders {', '.join(outer[:5])} seem to hold photos and their masks, which are no classes; "
            "put the photos alone in a folder for each class"
        )
    inner = sorted({path[:2] for path in paths})
    if len(inner) > len(outer) > 1 and all(len(path) > 1 for path in paths):
        raise InputError(
            f"its classes may be the {len(outer)} outer folders, such as {outer[0]}, or the "
            f"{len(inner)} inner ones, such as {'/'.join(inner[0])}; "
            "take the outer names with --label_column first, the inner "
            "names with --label_column last, or give both flags for both names"
        )


def classes_of(folders: Mapping[Place, Place], levels: Sequence[str]) -> dict[Place, str]:
    """Each image's class, from its `folders`. `levels` may choose the "first" and the "last" of them."""
    if loose := next((place for place, path in folders.items() if not path), None):
        raise no_class(loose)
    if not levels:
        _refuse_doubtful(set(folders.values()))
    places = [0 if level == "first" else -1 for level in levels or ["first"]]
    return {place: "/".join(path[i] for i in places) for place, path in folders.items()}


def no_class(place: Place) -> InputError:
    return InputError(
        f"{'/'.join(place)} has no class; put each image in a folder named after its class, or list the "
        "files and their labels in a CSV file beside them"
    )
