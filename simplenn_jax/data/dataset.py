"""Images with their labels."""

import dataclasses
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from simplenn_jax.base.errors import InputError, check_real
from simplenn_jax.base.mapped import blocks, collected, in_blocks, is_mapped
from simplenn_jax.data.images import clean_images
from simplenn_jax.data.labels import clean_labels


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Checked images and labels, as they came: scaling belongs to the model.

    Attributes:
        images: NHWC; uint8 where that loses nothing, else float32. A large set of files is mapped, read-only.
        labels: Integers or text, one per image; None for unlabelled data.
        test: The test part that came in the same file.
        source: The arguments of `load_dataset` that read it, so that a run can read it again.
        val: The validation part that came in the same file.
        names: Each image's file, where it came from one.
        inputs: The files and folders that were read for it.
    """

    images: np.ndarray
    labels: np.ndarray | None = None
    test: "Dataset | None" = None
    source: dict[str, Any] | None = None
    _: dataclasses.KW_ONLY
    val: "Dataset | None" = None
    names: np.ndarray | None = dataclasses.field(default=None, repr=False)
    inputs: tuple[Path, ...] = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        if self.source is None:  # `load_dataset` has cleaned its own, and knew their shape.
            object.__setattr__(self, "images", clean_images(self.images))
        if self.labels is not None:
            labels = clean_labels(self.labels)
            if len(labels) != len(self.images):
                raise InputError(f"there are {len(self.images)} images but {len(labels)} labels")
            object.__setattr__(self, "labels", labels)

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
        labels, names = (None if column is None else column[rows] for column in (self.labels, self.names))
        part = Dataset(images, labels, self.test, {}, val=self.val, names=names)
        object.__setattr__(part, "source", None)
        return part

    def split(self, share: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """The rest, and a held-out `share` of each class. Every class keeps an instance in the rest."""
        held = checked_split(self, share, seed, held_out_rows)
        return self[~held], self[held]


def checked_split(data: Dataset, share: float, seed: int, rule: Callable[..., np.ndarray]) -> np.ndarray:
    """The mask that a `rule` like `held_out_rows` gives, or a refusal."""
    check_real("the held-out share", share, "(0, 1)")
    held = rule(required_labels(data), share, seed)
    if not held.any():
        raise InputError(f"a share of {share} of {len(data)} images holds out none; raise it")
    return held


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
    return digest.hexdigest()
