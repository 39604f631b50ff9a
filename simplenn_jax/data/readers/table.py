"""A text table with a row per image, and the label in one column."""

import array
import collections
import itertools
import math
import re
from pathlib import Path

import numpy as np

from simplenn_jax.base.errors import InputError, notice, warn
from simplenn_jax.data.images import square_dim
from simplenn_jax.data.labels import from_text
from simplenn_jax.data.limits import check_room
from simplenn_jax.data.readers import cells
from simplenn_jax.data.readers.cells import is_number
from simplenn_jax.data.readers.raw import Choices, Raw, with_parts

_SUMMARIES = r"(grand |sub)?totals?:?|sum|mean|average"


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
    named = len(words) > 1 or words in (["label"], [str(choices.label_column).casefold()])
    if counting and not named and choices.like.revision > 1:
        notice("the first row counts the columns, and is taken for a header")
        return True
    return named


def _holds_an_image(cell: str) -> bool:
    return len(values := _listed(cell)) > 3 and all(map(is_number, values))


def _pixel_columns(names: list[str] | None, columns: list[int]) -> list[int]:
    """Where most are named alike, as pixel0, pixel1 and so on, those are the pixels, by their numbers."""
    if names is None:
        return columns
    patterns = {
        i: re.sub(r"[0-9]{1,9}", "0", names[i].strip()) for i in columns if not cells.is_index(names[i])
    }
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
    words = [label for label in counts if not is_number(label)]
    for word in (word for word in words if counts[word] == 1):
        if re.fullmatch(_SUMMARIES, word.casefold()) or (len(words) == 1 and len(counts) > 2):
            raise InputError(
                f"line {lines[labels.index(word)]} has the label {word!r}, which seems to be no class; "
                "remove the line or mend the label"
            )
    return len(pixels) - total


def read(path: Path, choices: Choices) -> Raw:
    rows = cells.rows_of(path)
    start = list(itertools.islice(rows, 2))
    if not start:
        raise InputError("it has no rows with cells separated by commas, semicolons, tabs or spaces")
    names = start[0][1] if _is_header(start[0][1], choices) else None
    width, sample = len(start[0][1]), start[-1][1]
    label = cells.label_column(names, width, choices, choices.labelled)
    split = cells.split_column(names, sample)
    others = [i for i in range(width) if i not in (label, split)]
    whole = [i for i in others if i < len(sample) and _holds_an_image(sample[i])][:1]
    columns = whole or _pixel_columns(names, others)
    if not columns:
        raise InputError("it has no columns of pixels")
    if label is None and not whole:
        _check_unlabelled(len(columns), choices)
    if names and (left_out := [repr(names[i]) for i in sorted(set(others) - set(columns))]):
        notice(f"these columns hold no pixels, and are left out: {', '.join(left_out[:10])}")

    labels, parts, lines, values, size = [], [], [], array.array("f"), None
    for row in itertools.chain(start[bool(names) :], rows):
        number, texts = row
        if not max(columns) < len(texts) <= width:
            raise InputError(f"line {number} has {len(texts)} cells, but the first row has {width}")
        pixels = _numbers(_listed(texts[whole[0]]) if whole else [texts[i] for i in columns], number)
        if len(pixels) != (size := size or len(pixels)):
            raise InputError(f"line {number} has {len(pixels)} pixels, but the first image has {size}")
        labels += [] if label is None else [cells.label_of(row, label)]
        parts.append(cells.part_of(row, split) or "train")
        lines.append(number)
        values.frombytes(pixels.tobytes())
        if len(values) % 2**22 < size:
            check_room([len(values)], 4)
    x = np.frombuffer(values, np.float32).reshape(len(lines), size or len(columns))
    end = _images_end(x, labels, lines) if choices.like.revision > 1 else len(x)
    x, y = x[:end], None if label is None else from_text(labels[:end])
    if split is None:
        return Raw(x, y)
    masks = {part: np.array(parts[:end]) == part for part in set(parts[:end])}
    return with_parts({part: Raw(x[mask], None if y is None else y[mask]) for part, mask in masks.items()})
