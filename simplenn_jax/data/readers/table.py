"""A text table with a row per image, and the label in one column or in one-hot columns."""

import array
import collections
import itertools
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from simplenn_jax.base.errors import InputError, notice, warn
from simplenn_jax.data.images import square_dim
from simplenn_jax.data.kinds import MULTILABEL, REGRESSION
from simplenn_jax.data.limits import check_room
from simplenn_jax.data.readers import cells, columns
from simplenn_jax.data.readers.cells import Row, is_number
from simplenn_jax.data.readers.columns import Header
from simplenn_jax.data.readers.parts import part_named
from simplenn_jax.data.readers.raw import Choices, Raw, with_parts
from simplenn_jax.data.readers.targets import class_of, labels_of, stacked

_SUMMARIES = r"(grand |sub)?totals?:?|sum|mean|average"
_LOOKED_AT = 50


def _numbers(texts: list[str], number: int) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):  # Infinite pixels are refused later, by instance.
            return np.array("\n".join(texts).replace(",", ".").split("\n"), np.float64).astype(np.float32)
    except ValueError:
        cell = next((cell for cell in texts if not is_number(cell)), "\n")
        raise InputError(f"line {number}: the pixel {cell[:20]!r} is not a number") from None


def _listed(cell: str) -> list[str]:
    """The values of a cell that holds a whole image."""
    return cell.strip("[] ").replace(",", " ").split()


def _is_header(first: list[str], choices: Choices) -> bool:
    numbers = [cell.strip() for cell in first if is_number(cell)]
    words = [cell.strip().casefold() for cell in first if not is_number(cell) and not _holds_an_image(cell)]
    counting = len(numbers) > 4 and any(numbers == [str(i + k) for i in range(len(numbers))] for k in (0, 1))
    named = len(words) > 1 or (
        len(words) == 1 and words[0] in ("label", *map(str.casefold, choices.label_column))
    )
    if counting and not named:
        notice("the first row counts the columns, and is taken for a header")
        return True
    return named


def _holds_an_image(cell: str) -> bool:
    return len(values := _listed(cell)) > 3 and all(map(is_number, values))


def _pixel_columns(header: Header, free: list[int]) -> list[int]:
    """Where most are named alike, as pixel0, pixel1 and so on, those are the pixels, by their numbers."""
    if (names := header.names) is None:
        return free
    patterns = {i: re.sub(r"[0-9]{1,9}", "0", names[i].strip()) for i in free if not header.is_index(i)}
    counts = collections.Counter(patterns.values())
    alike = [i for i, pattern in patterns.items() if counts[pattern] > 1]
    if 2 * len(alike) <= len(patterns):
        return list(patterns)
    if len({patterns[i] for i in alike}) > 1 or not re.fullmatch(r"\D*0", patterns[alike[0]]):
        return alike
    return sorted(alike, key=lambda i: int(re.sub(r"\D", "", names[i])))


def _check_unlabelled(width: int, choices: Choices) -> None:
    fits = [n == math.prod(choices.dim) if choices.dim else bool(square_dim(n)) for n in (width, width - 1)]
    if fits == [False, True]:
        raise InputError(
            f"its rows have {width} values, one more than an image; if one is the label, name it with "
            "--label_column first, last or a number from 0"
        )


def _images_end(pixels: np.ndarray, labels: list[str], lines: list[int]) -> int:
    """The number of rows before any total. Another summary, or a stray word among numbers, is refused."""
    total = (
        len(pixels) > 3 and pixels[-1].any() and np.allclose(pixels[:-1].sum(0, float), pixels[-1], 1e-5, 0)
    )
    if total:
        warn(f"line {lines[-1]} holds the sums of the lines above it, and is left out")
    counts = collections.Counter(labels[: len(pixels) - total])
    words = [label for label in counts if label and not is_number(label)]
    for word in (word for word in words if counts[word] == 1):
        if re.fullmatch(_SUMMARIES, word.casefold()) or (len(words) == 1 and len(counts) > 2):
            raise InputError(
                f"line {lines[labels.index(word)]} has the label {word!r}, which seems to be no class; "
                "remove the line or mend the label"
            )
    return len(pixels) - total


def _one_hot_end(width: int, rows: list[Row], end: str, choices: Choices) -> list[int]:
    """The columns at the "first" or "last" end that an image leaves over, if each row has one 1 in them."""
    places = list(range(width)) if end == "first" else list(reversed(range(width)))
    marks = list(
        itertools.takewhile(lambda i: all(columns.truth_of(r.at(i)) is not None for r in rows), places)
    )
    for count in range(1, len(marks) + 1):
        size = width - count
        leaves_an_image = size == math.prod(choices.dim) if choices.dim else square_dim(size)
        is_one_hot = all(sum(bool(columns.truth_of(row.at(i))) for i in marks[:count]) == 1 for row in rows)
        if leaves_an_image and (count == 1 or is_one_hot):
            return sorted(marks[:count])
    return places[:1]


def _label_columns(header: Header, rows: list[Row], choices: Choices) -> list[int]:
    wanted = choices.label_column
    if wanted in (("first",), ("last",)) and not header.named(*wanted):
        return _one_hot_end(header.width, rows, wanted[0], choices)
    places = [header.place_of(name) for name in wanted] or header.label_columns()
    if None in places and choices.task in (MULTILABEL, REGRESSION) and choices.is_for_a_model:
        return []  # Such a model names the columns that it learnt, which new data may lack.
    is_settled = None not in places and (wanted or len(places) == 1 or not (places or choices.labelled))
    if is_settled:
        return [place for place in places if place is not None]
    name = next((name for name in wanted if header.place_of(name) is None), "label")
    count = "no" if wanted or not places else len(places)
    names = header.names or []
    candidates = ", ".join(map(repr, [*names[:2], *names[2:][-1:]])) + " and so on, " if names else ""
    raise InputError(
        f"{count} columns are named like {name!r}; choose the label with --label_column: "
        f"{candidates}first, last, or a number from 0"
    )


class _Roles(NamedTuple):
    labels: list[int]
    split: columns.SplitColumn | None
    group: int | None
    pixels: list[int]
    is_whole: bool  # Whether one cell holds all the pixels.


def _roles(header: Header, rows: list[Row], choices: Choices) -> _Roles:
    labels = _label_columns(header, rows, choices)
    free = [i for i in range(header.width) if i not in labels]
    # Only a column that has a name with a part in it, or no numbers, can hold the parts.
    wordy = [i for i in free if part_named(header.name(i)) or not is_number(rows[-1].at(i))]
    split = columns.split_column(header, rows, wordy, choices.split_column)
    if split is None and choices.split_column not in (None, columns.NONE) and choices.trains:
        raise InputError(f"it has no column {choices.split_column!r} (--split_column)")
    free = [i for i in free if split is None or i != split.column]
    group = columns.group_column(header, free, choices)
    if group is None and (choices.split_by or columns.NONE).casefold() != columns.NONE and choices.trains:
        raise InputError(f"it has no column {choices.split_by!r} (--split_by)")
    free = [i for i in free if i != group]
    whole = [i for i in free if _holds_an_image(rows[0].at(i))][:1]
    if not (pixels := whole or _pixel_columns(header, free)):
        raise InputError("it has no columns of pixels")
    if not labels and not whole:
        _check_unlabelled(len(pixels), choices)
    if header.names and (left_out := [repr(header.name(i)) for i in sorted(set(free) - set(pixels))]):
        notice(f"these columns hold no pixels, and are left out: {', '.join(left_out[:10])}")
    return _Roles(labels, split, group, pixels, bool(whole))


def read(path: Path, choices: Choices) -> Raw:
    rows = cells.wide_rows(path)
    start = list(itertools.islice(rows, _LOOKED_AT))
    if not start:
        raise InputError("it has no rows with cells separated by commas, semicolons, tabs or spaces")
    first = start[0].cells
    header = Header(start.pop(0).cells if _is_header(first, choices) else None, len(first))
    if not start:
        raise InputError("it has a header, but no images")
    roles, grouping = _roles(header, start, choices), cells.Thousands(delimiter := cells.delimiter_of(path))

    told = [*roles.labels, *([] if roles.group is None else [roles.group])]
    kept, parts, values, size = [], [], array.array("f"), None
    for row in itertools.chain(start, rows):
        if not max(roles.pixels) < len(row.cells) <= header.width:
            raise InputError(
                f"line {row.line} has {len(row.cells)} cells, but the first row has {header.width}"
            )
        texts = (
            _listed(row.cells[roles.pixels[0]]) if roles.is_whole else [row.cells[i] for i in roles.pixels]
        )
        pixels = _numbers(texts, row.line)
        grouping.see(texts, row.line)
        if len(pixels) != (size := size or len(pixels)):
            raise InputError(f"line {row.line} has {len(pixels)} pixels, but the first image has {size}")
        parts.append(roles.split.part_of(row) if roles.split else "train")
        kept.append(Row(row.line, [row.at(i) for i in told]))
        values.frombytes(pixels.tobytes())
        if len(values) % 2**22 < size:
            check_room([len(values)], 4)
    grouping.check()
    x = np.frombuffer(values, np.float32).reshape(len(kept), -1)
    return _labelled(
        x,
        Header(header.names and [header.name(i) for i in told], len(told)),
        kept,
        parts,
        len(roles.labels),
        delimiter,
        choices,
    )


def _labelled(
    x: np.ndarray,
    header: Header,
    rows: list[Row],
    parts: list[str],
    width: int,
    delimiter: str,
    choices: Choices,
) -> Raw:
    """`rows` have `width` cells of labels, and then perhaps their group."""
    places = range(width)
    texts = [class_of(header, row, places) for row in rows] if width else []
    end = _images_end(x, texts, [row.line for row in rows])
    x, rows, parts = x[:end], rows[:end], parts[:end]
    labels = labels_of(header, rows, [None] * end, places, delimiter, choices)
    if width and not labels[0]:
        raise InputError(f"line {rows[0].line} has no label")
    y = stacked(labels) if width else None
    groups = columns.groups_of(header, width if header.width > width else None, rows, labels, choices)

    def part(name: str) -> Raw:
        mask = np.array(parts) == name
        own = slice(None) if mask.all() else mask
        return Raw(x[own], y and y._replace(values=y.values[own]), groups=groups and np.array(groups)[own])

    return with_parts({name: part(name) for name in set(parts)})
