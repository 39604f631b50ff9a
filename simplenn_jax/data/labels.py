"""Class labels as people store them, and their indices."""

import unicodedata
from typing import Any

import numpy as np

from simplenn_jax.base.errors import InputError, warn


def clean_labels(labels: Any) -> np.ndarray:
    """A vector of integers, booleans or text, from a row, a column or a one-hot matrix."""
    y: Any = np.asarray(labels)
    if y.dtype.kind == "O":
        y = np.array(y.tolist())
    if y.dtype.kind == "S":
        y = np.char.decode(y, "utf-8")
    if y.dtype.kind not in "biufU":
        raise InputError(f"labels must be all whole numbers or all text, not of type {y.dtype}")
    if y.ndim == 2 and min(y.shape) > 1 and y.dtype.kind != "U" and np.isin(y, (0, 1)).all():
        for axis in (1, 0):
            if (y.sum(axis) == 1).all():
                return y.argmax(axis).astype(np.int64)
    if y.size != max(y.shape, default=1) and y.size:
        raise InputError(f"labels of shape {y.shape} are neither a vector nor one-hot; give one per image")
    y = y.ravel()
    if y.dtype.kind == "f":
        whole = (y == np.round(y)) & (np.abs(y) <= 2**53)
        if not whole.all():
            first = int(whole.argmin())
            raise InputError(
                f"instance {first} (from 0) has the label {y[first]}; classes are whole numbers, "
                "so say --task regression if it is a measurement"
            )
    return y.astype(np.int64) if y.dtype.kind in "iuf" else y


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip(" .,;")


def classes_of(labels: np.ndarray) -> np.ndarray:
    classes = np.unique(labels)
    if len(classes) < 2:
        raise InputError(
            f"every label is {classes[0].item()!r}, which is one class; training needs two classes or more"
        )
    spellings: dict[str, str] = {}
    for name in classes.tolist() if classes.dtype.kind == "U" else ():
        # Single letters are left alone, because the classes of an alphabet do differ in case.
        if len(name) > 1 and (other := spellings.setdefault(_loosely(name), name)) != name:
            warn(f"the labels {other!a} and {name!a} count as two classes; if they are one, spell them alike")
    return classes


def places_among(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Each label's place among `classes`, or -1 for one that is not there."""
    as_text = "U" in (labels.dtype.kind, classes.dtype.kind)

    def key(label: Any) -> Any:
        # macOS writes an accent in a folder's name apart from its letter.
        return unicodedata.normalize("NFC", str(label)) if as_text else label

    place = {key(c): i for i, c in enumerate(classes.tolist())} | {
        c: i for i, c in enumerate(classes.tolist())
    }
    present, inverse = np.unique(labels, return_inverse=True)
    found = np.array([place.get(c, place.get(key(c), -1)) for c in present.tolist()], np.int32)
    return found[inverse]


def class_indices(labels: np.ndarray, classes: np.ndarray, part: str) -> np.ndarray:
    """`places_among`, with a warning of unknown labels."""
    found = places_among(labels, classes)
    if (found < 0).any():
        unknown = ", ".join(map(repr, np.unique(labels[found < 0])[:10].tolist()))
        warn(f"the {part} data has labels that training lacks, and they count as wrong: {unknown}")
    return found
