"""What a run is given, once it has been read."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from simplenn_jax.data.dataset import Dataset, required_labels
from simplenn_jax.tasks.task import Task
from simplenn_jax.trained.model import Model


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The parts are split, and have the size that the network takes."""

    train: Dataset
    val: Dataset | None
    test: Dataset | None
    places: np.ndarray  # Of the training instances in DATA.
    task: Task
    init: Model | None  # It is also the pretrained model, where there is one.
    needs_head: bool  # Whether `init` gets a new last layer.
    reading: dict[str, Any]  # For `Model.reading`.
    description: dict[str, Any]  # Of the data as it was given, for config.json.
    files: tuple[Path, ...]  # Those that the data was read from.
    # The features of samples, which `auto`'s rules, a new head and the run may all ask for.
    features: dict[Any, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def targets(self) -> np.ndarray:
        return self.task.targets(required_labels(self.train), "training")
