"""Images with their labels."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from simplenn_jax.base.errors import InputError, check_real
from simplenn_jax.base.mapped import blocks, collected, in_blocks, is_mapped
from simplenn_jax.data.groups import Rule, by_groups, checked_groups, group_numbers
from simplenn_jax.data.images import clean_images
from simplenn_jax.data.kinds import CLASSIFICATION, KINDS, checked_labels


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Checked images and labels, as they came: scaling belongs to the model.

    Attributes:
        images: NHWC; uint8 where that loses nothing, else float32. A large set of files is mapped, read-only.
        labels: A class for each image, as an integer or text; None for unlabelled data. For "regression", a
            number or a row of them. For "multilabel", a row of booleans, which may be given as a set of tags.
        test: The test part that came in the same file.
        source: The arguments of `load_dataset` that read it, so that a run can read it again.
        val: The validation part that came in the same file.
        names: Each image's file, where it came from one.
        inputs: The files and folders that were read for it.
        task: "classification", "multilabel" or "regression"; by default the one that the labels allow. Whole
            numbers are classes.
        label_names: The name of each column of the labels, for the last two tasks.
        groups: For each image, its patient or the like. Every split keeps a group on one side.
    """

    images: np.ndarray
    labels: np.ndarray | None = None
    test: "Dataset | None" = None
    source: dict[str, Any] | None = None
    _: dataclasses.KW_ONLY
    val: "Dataset | None" = None
    names: np.ndarray | None = dataclasses.field(default=None, repr=False)
    inputs: tuple[Path, ...] = dataclasses.field(default=(), repr=False)
    task: str | None = None
    label_names: tuple[str, ...] | None = None
    groups: np.ndarray | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.source is None:  # `load_dataset` has cleaned its own, and knew their shape.
            object.__setattr__(self, "images", clean_images(self.images))
        if self.labels is not None:
            found = checked_labels(self.labels, len(self), self.task, self.label_names)
            for name, value in zip(("labels", "task", "label_names"), found, strict=True):
                object.__setattr__(self, name, value)
        if self.groups is not None:
            object.__setattr__(self, "groups", checked_groups(self.groups, len(self)))

    def __len__(self) -> int:
        return len(self.images)

    @property
    def dim(self) -> tuple[int, int, int]:
        return self.images.shape[1], self.images.shape[2], self.images.shape[3]

    def __getitem__(self, rows: slice | np.ndarray) -> "Dataset":
        """Some of the instances, with the same test and validation parts."""
        if is_mapped(self.images) and not isinstance(rows, slice):
            places = np.arange(len(self))[rows]
            images = collected((len(places), *self.dim), self.images.dtype, in_blocks(self.images, places))
        else:
            images = self.images[rows]
        columns = {name: getattr(self, name) for name in ("labels", "names", "groups")}
        columns = {name: column[rows] for name, column in columns.items() if column is not None}
        part = dataclasses.replace(self, images=images, source={}, inputs=(), **columns)
        object.__setattr__(part, "source", None)
        return part

    def split(self, share: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """The rest, and a held-out `share` of each class. Every class keeps an instance in the rest.

        Data with `groups` gives up that share of its groups.
        """
        held = checked_split(self, share, seed, held_out_rows if self.task == CLASSIFICATION else any_rows)
        return self[~held], self[held]


def for_task(data: Dataset, task: str | None) -> Dataset:
    """With its labels taken as those of `task`. A task of one's own takes them as they are."""
    if data.labels is None or task not in KINDS or task == data.task:
        return data
    changed = dataclasses.replace(data, task=task, source=data.source or {})
    object.__setattr__(changed, "source", data.source)
    return changed


def checked_split(data: Dataset, share: float, seed: int, rule: Rule) -> np.ndarray:
    """The mask that a `rule` like `held_out_rows` gives for whole groups, or a refusal."""
    check_real("the held-out share", share, "(0, 1)")
    numbers = group_numbers(data.groups, len(data))
    held = by_groups(rule, required_labels(data), numbers, share, seed)
    if not held.any():
        what = f"{len(data)} images" if data.groups is None else f"{len(set(numbers))} groups (--split_by)"
        raise InputError(f"a share of {share} of {what} holds out none; raise it")
    return held


def any_rows(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """`held_out_rows`, whatever the labels are."""
    return held_out_rows(np.zeros(len(labels)), share, seed)


def held_out_rows(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """The mask of `Dataset.split`."""
    # RandomState, because NumPy promises that its stream never changes.
    order = np.random.RandomState(seed).permutation(len(labels))
    held, owed = np.zeros(len(labels), bool), 0.0
    for label in np.unique(labels):
        members = order[labels[order] == label]
        owed += share * len(members)
        count = max(0, min(round(owed), len(members) - 1))
        held[members[:count]], owed = True, owed - count
    return held


def some_rows(count: int, most: int) -> np.ndarray:
    """Up to `most` of `count` places, in order, and always the same ones."""
    # RandomState, because NumPy promises that its stream never changes.
    return np.sort(np.random.RandomState(0).permutation(count)[:most])


def required_labels(data: Dataset) -> np.ndarray:
    if data.labels is None:
        raise InputError("the data has no labels")
    return data.labels


def sha256_of(images: np.ndarray) -> Any:
    digest = hashlib.sha256(f"{images.shape} {images.dtype}".encode())
    for part in blocks(images):
        digest.update(np.ascontiguousarray(images[part]).data)
    return digest


def sha256(data: Dataset) -> str:
    """Of the contents, so the same images have the same digest in any format."""
    digest = sha256_of(data.images)
    digest.update(repr(required_labels(data).tolist()).encode())
    for column in (data.label_names, data.groups):
        digest.update(b"" if column is None else repr(np.asarray(column).tolist()).encode())
    return digest.hexdigest()
