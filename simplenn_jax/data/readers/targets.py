"""From a table's cells to class labels, or a refusal of cells that are measurements or tags."""

import collections
import re
from collections.abc import Collection, Sequence

import numpy as np

from simplenn_jax.base.errors import InputError

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_FRACTION = re.compile(r"[+-]?[0-9]*[.,][0-9]*[1-9][0-9]*")
# Up to this many different values are taken for classes, whatever they are.
_FEW = 10


def from_text(words: Sequence[str]) -> np.ndarray:
    """Numbers where every word is one, and no two spellings mean the same one; else the words."""
    spellings = set(words)
    if not all(map(_NUMBER.fullmatch, spellings)):
        return np.array(words, str)
    try:
        numbers = np.array(words, np.int64)
    except (ValueError, OverflowError):
        numbers = np.array(words, np.float64)
    return numbers if len(np.unique(numbers)) == len(spellings) else np.array(words, str)


def _joins_tags(labels: Collection[str]) -> str | None:
    """A label that is a list of words which other labels use too, if most labels of several words are."""
    for separator in (r"\s*[;,|]\s*", r"\s+"):
        tags = {label: set(re.split(separator, label.strip("[]"))) for label in labels}
        uses = collections.Counter(tag for own in tags.values() for tag in own)
        several = sorted(label for label in labels if len(tags[label]) > 1)
        lists = [label for label in several if all(uses[tag] > 1 for tag in tags[label])]
        # "red apple" and "green pear" are names, unless one of their words also stands alone.
        is_sure = separator != r"\s+" or any(tag in labels for label in lists for tag in tags[label])
        if lists and 2 * len(lists) >= len(several) and is_sure:
            return lists[0]
    return None


def _are_numbers(labels: Collection[str]) -> bool:
    return all(_NUMBER.fullmatch(label.replace(",", ".")) for label in labels)


def _are_measurements(counts: collections.Counter[str], is_vouched_for: bool) -> bool:
    if counts and _are_numbers(counts):
        numbers = sorted(float(label.replace(",", ".")) for label in counts)
        if numbers[0] in (0, 1) and numbers[-1] - numbers[0] < len(numbers):  # Classes, numbered in turn.
            return False
        is_even = max(counts.values()) <= min(counts.values()) + 1
        if len(counts) > _FEW and not is_even and not is_vouched_for:
            return True
    return len(counts) > _FEW // 2 and 2 * len(counts) > counts.total()


def check_classes(labels: Sequence[str], column: str, *, says_classes: bool, is_chosen: bool) -> None:
    """`says_classes` if the column is named like `class`, and `is_chosen` if the user named it."""
    counts = collections.Counter(filter(None, labels))
    has_fractions = _are_numbers(counts) and any(map(_FRACTION.fullmatch, counts))
    if has_fractions or (not says_classes and _are_measurements(counts, is_chosen)):
        raise InputError(
            f"its column {column!r} has {len(counts)} values in {counts.total()} rows, such as "
            f"{next(iter(counts))!r}, so it seems to hold measurements, and regression is not supported yet; "
            "if they are classes, name the column `class` and give each a name or a whole number"
        )
    if example := _joins_tags(counts):
        raise InputError(
            f"its column {column!r} seems to hold several tags per image, such as {example!r}, and an image "
            "can have only one class so far; if each combination is a class, join its words with _"
        )
