"""What the shell asks of a task."""

import dataclasses
import re
from typing import Any, ClassVar, NamedTuple

import numpy as np

from simplenn_jax.base.errors import InputError, check_choice
from simplenn_jax.data.dataset import Dataset, any_rows, some_rows
from simplenn_jax.objective.objective import Objective
from simplenn_jax.tasks import heads
from simplenn_jax.tasks.calibration import Calibration

TASKS: dict[str, type["Task"]] = {}
Figures = dict[str, float | None]
_SPELLINGS = {"f1": "F1", "r2": "R2"}


class Metric(NamedTuple):
    """Records and results hold it as `val_NAME` and `test_NAME`."""

    name: str
    lower_is_better: bool = False
    is_share: bool = False

    @property
    def title(self) -> str:
        words = (_SPELLINGS.get(word, word) for word in self.name.split("_"))
        return re.sub("^val ", "validation ", " ".join(words))

    @property
    def label(self) -> str:
        """For an axis or a column, whose values are multiplied by `factor`."""
        return f"{self.title} (%)" if self.is_share else self.title

    @property
    def factor(self) -> float:
        return 100 if self.is_share else 1

    def text(self, value: float | None) -> str:
        if value is None:
            return "none"
        return f"{100 * value:.2f}%" if self.is_share else f"{value:.4g}"

    def rank(self, value: float | None) -> float:
        """A key that sorts the best first."""
        if value is None:
            return np.inf
        return value if self.lower_is_better else -value


class Merit(NamedTuple):
    """How well some weights validate. Higher is better."""

    value: float
    error: float  # Its standard error.


class Units(NamedTuple):
    """A network's output z stands for the number centre + spread z."""

    centre: tuple[float, ...]
    spread: tuple[float, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A subclass needs a `name`, its `metrics`, and the four methods that raise here.

    A user's labels become *targets*, which the loss takes. A network's outputs become *decisions*, which
    are scored against the targets, and decoded to labels again.
    """

    name: ClassVar[str]
    metrics: ClassVar[tuple[Metric, ...]]  # The first one ranks runs.
    losses: ClassVar[tuple[str, ...]] = ("mse",)  # `auto` takes the last.
    survives_shifts: ClassVar[bool] = False  # Whether an image that is moved a little always keeps its label.

    labels: np.ndarray  # The name of each output.
    balance: bool = False  # Whether rare targets weigh as much as common ones.
    units: Units | None = None

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS[cls.name] = cls

    @classmethod
    def for_data(cls, data: Dataset) -> "Task":
        """From the labels of the training data."""
        raise NotImplementedError

    def targets(self, data: Dataset, part: str) -> np.ndarray:
        """`part` names the data in messages."""
        raise NotImplementedError

    def decoded(self, decisions: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def figures(self, decisions: np.ndarray, targets: np.ndarray) -> Figures:
        """The value of each metric, by its name."""
        raise NotImplementedError

    @staticmethod
    def decisions(z: Any) -> Any:
        """For a batch of outputs, in NumPy or JAX."""
        return z

    def with_loss(self, objective: Objective, targets: np.ndarray) -> Objective:
        """`objective` has the loss that the user chose, and a task may change it."""
        return objective

    def merit(self, decisions: np.ndarray, targets: np.ndarray) -> Merit | None:
        """With None, validation compares the loss."""
        return None

    def doubt(self, decisions: np.ndarray, targets: np.ndarray, part: str) -> str | None:
        """A sentence, if the decisions are no better than a guess."""
        return None

    def held_out(self, labels: np.ndarray, share: float, seed: int) -> np.ndarray:
        """The mask of the instances that a split holds out. It takes labels or targets."""
        return any_rows(labels, share, seed)

    def head_sample(self, targets: np.ndarray) -> np.ndarray:
        """The places of the instances that a new head is first fitted to."""
        return some_rows(len(targets), heads.SAMPLE)

    def wanted_outputs(self, targets: np.ndarray) -> np.ndarray:
        """(n, outputs), under the squared loss."""
        return targets.reshape(len(targets), -1)

    def weights(self, targets: np.ndarray) -> np.ndarray:
        """Of each training instance in f."""
        return np.ones(len(targets))

    def sharpening(self, z: np.ndarray, targets: np.ndarray) -> tuple[float, Any]:
        """The factor and the shift that make outputs under the squared loss into those for cross-entropy."""
        return 1.0, 0.0

    def decided(self, z: np.ndarray, calibration: Calibration | None) -> np.ndarray:
        """The `decisions` of a finished model."""
        return self.decisions(z)

    def margins(self, z: np.ndarray, calibration: Calibration | None) -> np.ndarray:
        """How far each instance's outputs are from another decision."""
        return np.full(len(z), np.inf)

    def knows(self, data: Dataset) -> bool:
        """Whether the data's labels can be scored."""
        return True

    def columns(self) -> list[str]:
        """The header of a table of predictions, after its column of files."""
        return [f"predicted({label})" for label in self.labels.tolist()]

    def cells(self, z: np.ndarray, calibration: Calibration | None) -> list[list[Any]]:
        """Its rows."""
        return self.decoded(self.decided(z, calibration)).reshape(len(z), -1).tolist()

    def true_cells(self, targets: np.ndarray) -> list[list[Any]]:
        """Those that a table gives for the truth."""
        if self.has_probabilities:
            return [[text] for text in self.texts(targets)]
        return self.cells(targets, None)

    def texts(self, decisions: np.ndarray) -> list[str]:
        """For people. It takes targets too."""
        return [
            ", ".join(f"{value:.6g}" for value in row)
            for row in self.decoded(decisions).reshape(len(decisions), -1)
        ]

    def misses(self, z: np.ndarray, targets: np.ndarray, calibration: Calibration | None) -> np.ndarray:
        """How far off each instance is. Above 0, it is a mistake."""
        return np.abs(z - self.wanted_outputs(targets)).max(1)

    def by_output(self, decisions: np.ndarray, targets: np.ndarray) -> list[dict[str, Any]]:
        """For each output its `label`, the `count` of its instances, and its own figures."""
        return []

    @property
    def has_probabilities(self) -> bool:
        return type(self).probabilities is not Task.probabilities

    def calibration(self, z: np.ndarray, targets: np.ndarray) -> Calibration | None:
        """From the outputs for instances that the model has not learnt from."""
        return None

    def probabilities(self, z: Any, calibration: Calibration | None) -> Any:
        """In NumPy or JAX."""
        raise InputError(f"a model for the task {self.name} gives no probabilities")


class Unlabelled(Task):
    """The targets of `fit` that only its loss can judge."""

    metrics = (Metric("accuracy", is_share=True),)  # Every record has this key.

    @staticmethod
    def decisions(z: Any) -> None:
        return None


def task_named(name: str) -> type[Task]:
    check_choice("task", name, TASKS)
    return TASKS[name]


def metric_named(name: str) -> Metric | None:
    """What is known of a number that records and results hold under `name`."""
    known = [Metric(name, lower_is_better=True) for name in ("f", "seconds", "val_loss", "batch_loss")]
    for task in TASKS.values():
        known += [
            each._replace(name=f"{part}_{each.name}") for each in task.metrics for part in ("val", "test")
        ]
    return next((metric for metric in known if metric.name == name), None)


def ratio(part: Any, whole: Any) -> float | None:
    return float(part / whole) if whole else None
