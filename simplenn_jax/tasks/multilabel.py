"""Any number of tags for each image. Targets and decisions are 1 for a tag that is set, and else -1."""

import dataclasses
import math
from typing import Any

import numpy as np

from simplenn_jax.base.errors import InputError, warn
from simplenn_jax.data.dataset import Dataset, required_labels
from simplenn_jax.data.kinds import MULTILABEL
from simplenn_jax.data.labels import places_among
from simplenn_jax.objective.objective import Objective, default_C
from simplenn_jax.tasks.calibration import Calibration, fitted_shifts
from simplenn_jax.tasks.task import Figures, Merit, Metric, Task, ratio


def _names(data: Dataset) -> np.ndarray:
    return np.array(data.label_names or range(required_labels(data).shape[1]))


def _counts(decisions: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each tag, how often it is rightly given, how often it is given, and how often it is true."""
    given, true = decisions > 0, targets > 0
    return (given & true).sum(0), given.sum(0), true.sum(0)


def _mean_f1(decisions: np.ndarray, targets: np.ndarray) -> float | None:
    """Over the tags that are ever true or given."""
    right, given, true = _counts(decisions, targets)
    occurs = given + true > 0
    return float(np.mean(2 * right[occurs] / (given + true)[occurs])) if occurs.any() else None


class Multilabel(Task):
    name = MULTILABEL
    metrics = Metric("mean_f1", is_share=True), Metric("exact_match", is_share=True)
    losses = "mse", "cross-entropy"
    survives_shifts = True

    @classmethod
    def for_data(cls, data: Dataset) -> Task:
        is_set = required_labels(data)
        if (is_set == is_set[:1]).all():
            raise InputError("every image has the same tags, so there is nothing to learn")
        if (unused := _names(data)[~is_set.any(0)]).size:
            warn(f"no training image has these tags: {', '.join(map(repr, unused[:10].tolist()))}")
        return cls(_names(data))

    def _places(self, data: Dataset) -> np.ndarray:
        """Of the data's columns among ours. Columns without names are in our order."""
        if data.label_names is None and required_labels(data).shape[1] == len(self.labels):
            return np.arange(len(self.labels))
        return places_among(_names(data), self.labels)

    def knows(self, data: Dataset) -> bool:
        return data.task == self.name and bool((self._places(data) >= 0).any())

    def targets(self, data: Dataset, part: str) -> np.ndarray:
        places, is_set = self._places(data), required_labels(data)
        if (unknown := _names(data)[(places < 0) & is_set.any(0)]).size:
            names = ", ".join(map(repr, unknown[:10].tolist()))
            warn(f"the {part} data has tags that training lacks, and they are not scored: {names}")
        targets = np.full((len(data), len(self.labels)), -1, np.float32)
        targets[:, places[places >= 0]] = np.where(is_set[:, places >= 0], 1, -1)
        return targets

    def decided(self, z: np.ndarray, calibration: Calibration | None) -> np.ndarray:
        return calibration.logits(z) if calibration else z

    def margins(self, z: np.ndarray, calibration: Calibration | None) -> np.ndarray:
        return np.abs(self.decided(z, calibration)).min(1) / (calibration.sharpness if calibration else 1)

    def decoded(self, decisions: np.ndarray) -> np.ndarray:
        return decisions > 0

    def figures(self, decisions: np.ndarray, targets: np.ndarray) -> Figures:
        is_exact = ((decisions > 0) == (targets > 0)).all(1)
        return {"mean_f1": _mean_f1(decisions, targets), "exact_match": float(is_exact.mean())}

    def with_loss(self, objective: Objective, targets: np.ndarray) -> Objective:
        loss = "logistic" if objective.loss == "cross-entropy" else objective.loss
        return dataclasses.replace(objective, loss=loss, C=objective.C or default_C(len(targets)))

    def merit(self, decisions: np.ndarray, targets: np.ndarray) -> Merit:
        f1, count = _mean_f1(decisions, targets) or 0.0, len(targets)
        padded = (f1 * count + 1) / (count + 2)
        return Merit(f1, math.sqrt(padded * (1 - padded) / count))

    def doubt(self, decisions: np.ndarray, targets: np.ndarray, part: str) -> str | None:
        f1, guess = _mean_f1(decisions, targets), _mean_f1(np.ones_like(targets), targets) or 0
        if f1 is None or f1 == 1 or f1 > guess:
            return None
        return (
            f"the model's mean F1 on the {part} data, {f1:.1%}, is no better than giving every tag "
            f"({guess:.1%})"
        )

    def sharpening(self, z: np.ndarray, targets: np.ndarray) -> tuple[float, Any]:
        found = fitted_shifts(z, targets > 0)
        return found.sharpness, np.array(found.shifts)

    def columns(self) -> list[str]:
        return ["label", *(f"p({label})" for label in self.labels.tolist())]

    def cells(self, z: np.ndarray, calibration: Calibration | None) -> list[list[Any]]:
        chances = self.probabilities(z, calibration).round(8).tolist()
        return [
            [text, *own] for text, own in zip(self.texts(self.decided(z, calibration)), chances, strict=True)
        ]

    def texts(self, decisions: np.ndarray) -> list[str]:
        return [";".join(self.labels[row > 0].astype(str)) for row in decisions]

    def misses(self, z: np.ndarray, targets: np.ndarray, calibration: Calibration | None) -> np.ndarray:
        return (-targets * self.decided(z, calibration)).max(1)

    def by_output(self, decisions: np.ndarray, targets: np.ndarray) -> list[dict[str, Any]]:
        return [
            {
                "label": label,
                "count": int(true),
                "precision": ratio(right, given),
                "recall": ratio(right, true),
                "f1": ratio(2 * right, given + true),
            }
            for label, right, given, true in zip(
                self.labels.tolist(), *_counts(decisions, targets), strict=True
            )
        ]

    def calibration(self, z: np.ndarray, targets: np.ndarray) -> Calibration | None:
        return fitted_shifts(z, targets > 0)

    def probabilities(self, z: Any, calibration: Calibration | None) -> Any:
        return (1 + z.__array_namespace__().tanh(self.decided(z, calibration) / 2)) / 2
