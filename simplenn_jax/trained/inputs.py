"""What a run is given, once it has been read."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np

from simplenn_jax.data.copies import digests_of
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.data.groups import group_numbers
from simplenn_jax.tasks.task import Task
from simplenn_jax.trained.model import Model


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The parts are split, and have the size that the network takes."""

    train: Dataset
    val: Dataset | None
    test: Dataset | None
    places: np.ndarray  # Of the training instances in DATA.
    val_places: np.ndarray  # Likewise, or in their own data if they are no share of DATA.
    task: Task
    init: Model | None  # It is also the pretrained model, where there is one.
    needs_head: bool  # Whether `init` gets a new last layer.
    reading: dict[str, Any]  # For `Model.reading`.
    description: dict[str, Any]  # Of the data as it was given, for config.json.
    files: tuple[Path, ...]  # Those that the data was read from.
    # The features of samples, which `auto`'s rules, a new head and the run may all ask for.
    features: dict[Any, np.ndarray] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def targets(self) -> np.ndarray:
        return self.task.targets(self.train, "training")

    @functools.cached_property
    def digests(self) -> np.ndarray:
        """Of the training images."""
        return digests_of(self.train.images)

    @functools.cached_property
    def groups(self) -> np.ndarray:
        """The training instances that are left out together: those of one group, and exact copies."""
        return group_numbers(self.train.groups, len(self.train), self.digests)
