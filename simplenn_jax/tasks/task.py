"""What the shell asks of a task."""

import dataclasses
import re
from typing import Any, ClassVar, NamedTuple

import numpy as np

from simplenn_jax.base.errors import InputError, check_choice
from simplenn_jax.data.dataset import held_out_rows, some_rows
from simplenn_jax.models.network.layer import Weights
from simplenn_jax.objective.objective import Objective
from simplenn_jax.tasks import heads
from simplenn_jax.tasks.calibration import Calibration

TASKS: dict[str, type["Task"]] = {}
Figures = dict[str, float | None]


class Metric(NamedTuple):
    """Records and results hold it as `val_NAME` and `test_NAME`."""

    name: str
    lower_is_better: bool = False
    is_share: bool = False

    @property
    def title(self) -> str:
        return re.sub("^val ", "validation ", self.name.replace("_", " "))

    @property
    def label(self) -> str:
        """For an axis or a column, whose values are multiplied by `factor`."""
        return f"{self.title} (%)" if self.is_share else self.title

    @property
    def factor(self) -> float:
        return 100 if self.is_share else 1

    def text(self, value: float) -> str:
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


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A subclass needs a `name`, its `metrics`, and the four methods that raise here.

    A user's labels become *targets*, which the loss takes. A network's outputs become *decisions*, which
    are scored against the targets, and decoded to labels again.
    """

    name: ClassVar[str]
    metrics: ClassVar[tuple[Metric, ...]]  # The first one ranks runs.

    labels: np.ndarray  # The name of each output.
    balance: bool = False  # Whether rare targets weigh as much as common ones.

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS[cls.name] = cls

    @classmethod
    def outputs_for(cls, labels: np.ndarray) -> np.ndarray:
        """The field `labels`, from those of the training instances."""
        raise NotImplementedError

    def targets(self, labels: np.ndarray, part: str) -> np.ndarray:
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
        return held_out_rows(np.zeros(len(labels)), share, seed)

    def head_sample(self, targets: np.ndarray) -> np.ndarray:
        """The places of the instances that a new head is first fitted to."""
        return some_rows(len(targets), heads.SAMPLE)

    def fitted_head(self, features: np.ndarray, targets: np.ndarray, loss: str) -> Weights:
        return heads.fitted_head(features, targets.reshape(len(targets), -1), loss)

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
