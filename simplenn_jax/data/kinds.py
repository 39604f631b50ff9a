"""The three kinds of labels: a class, several tags, or numbers. Each is named after its task."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from simplenn_jax.base.errors import InputError, check_choice
from simplenn_jax.data.labels import clean_labels

CLASSIFICATION, MULTILABEL, REGRESSION = KINDS = "classification", "multilabel", "regression"
_SEPARATORS = r"[;,|]"
_COLLECTIONS = list | tuple | set | frozenset | np.ndarray


class Labels(NamedTuple):
    """`values` are classes (n,), booleans (n, tags), or float64 (n,) or (n, outputs)."""

    values: np.ndarray
    task: str
    names: tuple[str, ...] | None = None  # Of the columns of `values`, where they have any.


def split_tags(cells: Sequence[str]) -> list[list[str]]:
    """At semicolons, commas and bars; or if no cell has one, at spaces. A cell may be a printed list."""
    separator = _SEPARATORS if any(re.search(_SEPARATORS, cell) for cell in cells) else r"\s+"

    def tags(cell: str) -> list[str]:
        quoted = re.findall(r"'([^']*)'|\"([^\"]*)\"", cell) if cell.startswith(("[", "(", "{")) else []
        words = map("".join, quoted) if quoted else re.split(separator, re.sub(r"^\[(.*)\]$", r"\1", cell))
        return [word.strip() for word in words if word.strip()]

    return [tags(cell.strip()) for cell in cells]


def from_tags(rows: Sequence[Any]) -> Labels:
    """From a collection of tags for each instance."""
    own = [{str(tag) for tag in row} for row in rows]
    names = sorted(
        set().union(*own), key=lambda name: (not name.isdecimal(), name.isdecimal() and int(name), name)
    )
    places = {name: place for place, name in enumerate(names)}
    values = np.zeros((len(own), len(names)), bool)
    for row, tags in zip(values, own, strict=True):
        row[[places[tag] for tag in tags]] = True
    return Labels(values, MULTILABEL, tuple(names))


def _are_lists_of_tags(labels: Any) -> bool:
    """Whether it holds a collection for each instance, and is no matrix of numbers."""
    if not isinstance(labels, list | tuple) and getattr(labels, "dtype", None) != np.dtype(object):
        return False
    if not len(labels) or not all(isinstance(row, _COLLECTIONS) for row in labels):
        return False
    if len({len(row) for row in labels}) > 1 or any(isinstance(row, set | frozenset) for row in labels):
        return True
    first = next(iter(labels))
    return len(labels) > 1 and len(first) > 1 and all(isinstance(tag, str) for tag in first)


def _rows(y: np.ndarray, count: int) -> np.ndarray:
    """(instances, columns), from a vector, a matrix or its transpose."""
    y = y.squeeze() if y.ndim > 2 else y
    if y.ndim > 2:
        raise InputError(f"labels of shape {y.shape} are neither a vector nor a matrix; give a row per image")
    if y.ndim < 2:
        return y.reshape(-1, 1)
    return y.T if len(y) != count and y.shape[1] == count else y


def _numbers(y: np.ndarray, count: int) -> np.ndarray:
    rows = _rows(y, count)
    try:
        values = rows.astype(np.float64, casting="same_kind" if rows.dtype.kind == "c" else "unsafe")
    except (ValueError, TypeError):
        values = np.vectorize(_number_or_nan, [float])(rows)
    if not (is_finite := np.isfinite(values)).all():
        row, column = np.argwhere(~is_finite)[0]
        raise InputError(
            f"instance {row} (from 0) has the target {rows[row].tolist()[column]!r}, which is no finite "
            "number; mend it, or leave that image out"
        )
    return values


def _number_or_nan(value: Any) -> float:
    try:
        return float(value)
    except (ValueError, TypeError):
        return np.nan


def _tags(y: np.ndarray, count: int) -> Labels:
    rows = _rows(y, count)
    if rows.dtype.kind in "USO" and rows.shape[1] == 1:
        return from_tags(split_tags(clean_labels(rows).astype(str).tolist()))
    values = _numbers(rows, count)
    if (is_mark := np.isin(values, (0, 1))).all():
        return Labels(values == 1, MULTILABEL)
    if values.shape[1] == 1:
        return from_tags(clean_labels(values)[:, None].tolist())
    row, column = np.argwhere(~is_mark)[0]
    raise InputError(
        f"instance {row} (from 0) has {values[row, column]:g} among its labels; several labels must be "
        "columns of 0 and 1, or a set of tags for each image"
    )


def _inferred(y: np.ndarray, count: int) -> str:
    """Whole numbers are classes, unless the task says otherwise."""
    if y.dtype.kind not in "biuf" or not y.size or y.ndim > 2:
        return CLASSIFICATION
    values = _numbers(y, count)
    if values.shape[1] == 1 or len(values) != count:
        return CLASSIFICATION if (values == values.round()).all() else REGRESSION
    sums_to_one = np.allclose(values.sum(1), 1) and values.min() >= 0
    if np.isin(values, (0, 1)).all():
        is_square_one_hot = len(values) == values.shape[1] and (values.sum(0) == 1).all()
        return CLASSIFICATION if sums_to_one or is_square_one_hot else MULTILABEL
    if sums_to_one or (values == values.round()).all():
        what = "shares that add up to 1" if sums_to_one else "several whole numbers"
        raise InputError(
            f"labels of shape {y.shape} are neither a vector nor one-hot, but {what} for each image; "
            "give one class per image, or say --task regression"
        )
    return REGRESSION


def checked_labels(labels: Any, count: int, task: str | None, names: Sequence[str] | None) -> Labels:
    """For `count` images. Without a `task`, it is the only one that the labels allow."""
    if task is not None:
        check_choice("task", task, KINDS)
    if task in (None, MULTILABEL) and _are_lists_of_tags(labels):
        found = from_tags(labels)
    else:
        y = np.asarray(labels)
        y = np.array(y.tolist()) if y.dtype.kind == "O" else y
        task = task or _inferred(y, count)
        if task == CLASSIFICATION:
            found = Labels(clean_labels(y), task)
        elif task == MULTILABEL:
            found = _tags(y, count)
        else:
            values = _numbers(y, count)
            found = Labels(values[:, 0] if values.shape[1] == 1 else values, task)
    if len(found.values) != count:
        raise InputError(f"there are {count} images but {len(found.values)} labels")
    if names is None or found.names is not None or found.task == CLASSIFICATION:
        return found
    names = tuple(map(str, names))
    if len(set(names)) != len(names) or len(names) != (*found.values.shape, 1)[1]:
        raise InputError(
            f"labels of shape {found.values.shape} need a different name for each column, not {names}"
        )
    return found._replace(names=names)
