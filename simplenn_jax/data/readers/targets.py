"""From a table's cells to classes, tags or numbers, by the task that is given or that they allow."""

import collections
import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from simplenn_jax.base.errors import InputError, notice
from simplenn_jax.data.kinds import CLASSIFICATION, MULTILABEL, REGRESSION, Labels, from_tags, split_tags
from simplenn_jax.data.readers.cells import Row, Thousands
from simplenn_jax.data.readers.columns import Header, truth_of
from simplenn_jax.data.readers.raw import Choices

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
# Up to this many different values are taken for classes, whatever they are.
_FEW = 10


class Target(NamedTuple):
    """One row's tags or numbers, by name."""

    task: str
    values: tuple[tuple[str, float], ...]


# A class is its text.
Label = str | Target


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


def _joins_tags(labels: Collection[str]) -> bool:
    """Whether some are lists of words that stand alone too, or most lists are of words that others use."""
    marked = [label for label in labels if re.search("[;|]", label)]
    if any(tag in labels for tags in split_tags(marked) for tag in tags):
        return True
    for separator in (r"\s*[;,|]\s*", r"\s+"):
        tags = {label: set(re.split(separator, label.strip("[]"))) for label in labels}
        uses = collections.Counter(tag for own in tags.values() for tag in own)
        several = [label for label in labels if len(tags[label]) > 1]
        lists = [label for label in several if all(uses[tag] > 1 for tag in tags[label])]
        # "red apple" and "green pear" are names, unless one of their words also stands alone.
        is_sure = separator != r"\s+" or any(tag in labels for label in lists for tag in tags[label])
        if lists and 2 * len(lists) >= len(several) and is_sure:
            return True
    return False


def _number(text: str) -> float:
    """NaN if it is none. A comma may be its decimal mark."""
    plain = text.replace(",", ".")
    return float(plain) if _NUMBER.fullmatch(plain) else math.nan


def _is_number(text: str) -> bool:
    return not math.isnan(_number(text))


def _is_fraction(text: str) -> bool:
    number = _number(text)
    return not (math.isnan(number) or number.is_integer())


def _are_measurements(counts: collections.Counter[str], is_vouched_for: bool) -> bool:
    if counts and all(map(_is_number, counts)):
        numbers = sorted(map(_number, counts))
        if numbers[0] in (0, 1) and numbers[-1] - numbers[0] < len(numbers):  # Classes, numbered in turn.
            return False
        is_even = max(counts.values()) <= min(counts.values()) + 1
        if len(counts) > _FEW and not is_even and not is_vouched_for:
            return True
    return len(counts) > _FEW // 2 and 2 * len(counts) > counts.total()


def class_of(header: Header, row: Row, columns: Sequence[int]) -> str:
    """The cell of one column; or among several, the names of those that are set."""
    if len(columns) == 1:
        return row.at(columns[0])
    marked = [place for place, column in enumerate(columns) if truth_of(row.at(column))]
    return ";".join(header.name(columns[place]) if header.names else str(place) for place in marked)


def _task_of_one(header: Header, rows: Sequence[Row], column: int, is_chosen: bool) -> str:
    name = header.name(column)
    counts = collections.Counter(filter(None, (row.at(column) for row in rows)))
    numbers = sum(count for label, count in counts.items() if _is_number(label))
    has_fractions = 2 * numbers > counts.total() and any(map(_is_fraction, counts))
    if has_fractions and column not in header.named("class", "category"):
        return REGRESSION
    is_named_tags = column in header.named("tags") and any(len(tags) > 1 for tags in split_tags(list(counts)))
    if not has_fractions and (is_named_tags or _joins_tags(counts)):
        return MULTILABEL
    if has_fractions or (not header.says_classes(column) and _are_measurements(counts, is_chosen)):
        raise InputError(
            f"its column {name!r} has {len(counts)} values in {counts.total()} rows, such as "
            f"{next(iter(counts))!r}, which may be measurements or classes; say which with "
            f"--task {REGRESSION} or --task {CLASSIFICATION}"
        )
    return CLASSIFICATION


def _task_of(header: Header, rows: Sequence[Row], columns: Sequence[int], choices: Choices) -> str:
    if choices.task or not choices.trains:
        return choices.task or CLASSIFICATION
    if len(columns) == 1:
        task = _task_of_one(header, rows, columns[0], bool(choices.label_column))
    else:
        marks = [[truth_of(row.at(i) or "0") for i in columns] for row in rows if any(map(row.at, columns))]
        is_one_hot = all(own.count(True) == 1 for own in marks)
        are_marks = not any(None in own for own in marks)
        task = REGRESSION if not are_marks else CLASSIFICATION if is_one_hot else MULTILABEL
    if task != CLASSIFICATION:
        notice(f"the labels are read for --task {task}")
    return task


def _marks(header: Header, row: Row, columns: Sequence[int]) -> list[bool]:
    marks = [truth_of(row.at(column) or "0") for column in columns]
    if None in marks:
        name = header.name(columns[marks.index(None)])
        raise InputError(f"line {row.line}: several label columns must hold 0 and 1, but {name!r} does not")
    return list(map(bool, marks))


def _classes(header: Header, rows: Sequence[Row], columns: Sequence[int]) -> list[str]:
    for row in (row for row in rows if len(columns) > 1 and any(map(row.at, columns))):
        if (count := sum(_marks(header, row, columns))) != 1:
            raise InputError(
                f"line {row.line} has {count} labels among its columns of 0 and 1, but a class is only one; "
                f"say --task {MULTILABEL}, or name one of the columns with --label_column"
            )
    return [class_of(header, row, columns) for row in rows]


def _marked_tags(header: Header, rows: Sequence[Row], columns: Sequence[int]) -> list[Target]:
    names = [header.name(column) for column in columns]
    writes_zeros = any(truth_of(row.at(column)) is False for row in rows for column in columns)
    for row in (row for row in rows if writes_zeros and not all(map(row.at, columns))):
        name = next(header.name(column) for column in columns if not row.at(column))
        raise InputError(
            f"line {row.line} has neither 0 nor 1 for {name!r}; fill that in, or remove the line"
        )
    return [Target(MULTILABEL, tuple(zip(names, _marks(header, row, columns), strict=True))) for row in rows]


def _listed_tags(rows: Sequence[Row], column: int) -> list[Target]:
    if bare := [row.line for row in rows if not row.at(column)]:
        notice(f"{len(bare)} images have no tag, such as that of line {bare[0]}")
    lists = split_tags([row.at(column) for row in rows])
    return [Target(MULTILABEL, tuple((tag, 1.0) for tag in sorted(set(tags)))) for tags in lists]


def _numbers(header: Header, rows: Sequence[Row], columns: Sequence[int], delimiter: str) -> list[Target]:
    names, thousands, targets = [header.name(column) for column in columns], Thousands(delimiter), []
    for row in rows:
        texts = [row.at(column).replace("\N{MINUS SIGN}", "-") for column in columns]
        numbers = list(map(_number, texts))
        for name, text, number in zip(names, texts, numbers, strict=True):
            if not math.isfinite(number):
                found = (
                    f"{text[:20]!r} for {name!r}, which is no number" if text else f"no value for {name!r}"
                )
                raise InputError(f"line {row.line} has {found}; mend that, or remove the line")
        thousands.see(texts, row.line)
        targets.append(Target(REGRESSION, tuple(zip(names, numbers, strict=True))))
    thousands.check()
    return targets


def labels_of(
    header: Header,
    rows: Sequence[Row],
    parts: Sequence[str | None],
    columns: Sequence[int],
    delimiter: str,
    choices: Choices,
) -> list[Label]:
    """Each row's label. It is empty in a part that has none at all."""
    labelled_parts = {part for row, part in zip(rows, parts, strict=True) if any(map(row.at, columns))}
    body = [row for row, part in zip(rows, parts, strict=True) if part in labelled_parts]
    if not body:
        return [""] * len(rows)
    task = _task_of(header, body, columns, choices)
    found: Sequence[Label]
    if task == REGRESSION:
        found = _numbers(header, body, columns, delimiter)
    elif task == CLASSIFICATION:
        found = _classes(header, body, columns)
    elif len(columns) > 1 or all(truth_of(row.at(columns[0]) or "0") is not None for row in body):
        found = _marked_tags(header, body, columns)
    else:
        found = _listed_tags(body, columns[0])
    if bare := next((row for row, label in zip(body, found, strict=True) if not label), None):
        raise InputError(f"line {bare.line} has no label")
    each = iter(found)
    return [next(each) if part in labelled_parts else "" for part in parts]


def stacked(labels: Sequence[Label]) -> Labels:
    """Of all parts together, so that they have one type and the same columns."""
    targets = [label for label in labels if isinstance(label, Target)]
    if not targets:
        words = list(map(str, labels))
        has_fractions = any(map(_is_fraction, set(words)))
        return Labels(np.array(words, str) if has_fractions else from_text(words), CLASSIFICATION)
    task, names = targets[0].task, [name for name, _ in targets[0].values]
    have_one_form = all([name for name, _ in target.values] == names for target in targets)
    if len(targets) < len(labels) or any(target.task != task for target in targets):
        raise InputError("its images have labels of different kinds; say which they are with --task")
    if have_one_form:
        return Labels(
            np.array([[value for _, value in target.values] for target in targets]), task, tuple(names)
        )
    if task == REGRESSION:
        raise InputError("its tables name their columns of numbers differently; give them the same header")
    return from_tags([[name for name, is_set in target.values if is_set] for target in targets])
