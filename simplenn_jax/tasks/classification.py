"""One class for each image. Targets and decisions are class indices, and -1 is a class that is unknown."""

import dataclasses
import math
from typing import Any

import numpy as np

from simplenn_jax.data.dataset import held_out_rows
from simplenn_jax.data.labels import class_indices, classes_of
from simplenn_jax.models.network.layer import Weights
from simplenn_jax.objective.objective import Objective
from simplenn_jax.tasks import heads
from simplenn_jax.tasks.calibration import Calibration, fitted_calibration
from simplenn_jax.tasks.task import Figures, Merit, Metric, Task


def _by_class(decisions: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each class that occurs, its instances that are right, and all its instances."""
    known = targets >= 0
    right = np.bincount(targets[known], (decisions == targets)[known])
    sizes = np.bincount(targets[known])
    return right[sizes > 0], sizes[sizes > 0]


def top_k_hits(z: np.ndarray, targets: np.ndarray, k: int) -> np.ndarray:
    """Whether each row's class is among its k largest scores. Ties go to the first class."""
    return (np.argsort(-z, axis=1, kind="stable")[:, :k] == targets[:, None]).any(1)


class Classification(Task):
    name = "classification"
    metrics = Metric("accuracy", is_share=True), Metric("balanced_accuracy", is_share=True)

    @classmethod
    def outputs_for(cls, labels: np.ndarray) -> np.ndarray:
        return classes_of(labels)

    def targets(self, labels: np.ndarray, part: str) -> np.ndarray:
        return class_indices(labels, self.labels, part)

    @staticmethod
    def decisions(z: Any) -> Any:
        return z.argmax(1)

    def decoded(self, decisions: np.ndarray) -> np.ndarray:
        return self.labels[decisions]

    def figures(self, decisions: np.ndarray, targets: np.ndarray) -> Figures:
        """The balanced accuracy is the mean of the classes' accuracies; None if they are equally large."""
        right, sizes = _by_class(decisions, targets)
        balanced = float(np.mean(right / sizes)) if len(set(sizes)) > 1 else None
        return {"accuracy": float(right.sum() / len(targets)), "balanced_accuracy": balanced}

    def with_loss(self, objective: Objective, targets: np.ndarray) -> Objective:
        if not self.balance:
            return objective
        counts = np.bincount(targets, minlength=len(self.labels))
        weights = len(targets) / np.count_nonzero(counts) / np.where(counts, counts, len(targets))
        return dataclasses.replace(objective, class_weights=weights)

    def _weighted(self, decisions: np.ndarray, targets: np.ndarray) -> tuple[float, float, float]:
        """The accuracy that counts, that of guessing, and the instances that would give one as sure."""
        right, sizes = _by_class(decisions, targets)
        if self.balance and len(sizes):
            return float(np.mean(right / sizes)), 1 / len(sizes), len(sizes) ** 2 / float(np.sum(1 / sizes))
        return float(right.sum() / len(targets)), float(sizes.max(initial=0) / len(targets)), len(targets)

    def merit(self, decisions: np.ndarray, targets: np.ndarray) -> Merit:
        accuracy, _, count = self._weighted(decisions, targets)
        # Agresti and Caffo add a hit and a miss, which keeps a comparison honest on few instances.
        padded = (accuracy * count + 1) / (count + 2)
        return Merit(accuracy, math.sqrt(padded * (1 - padded) * (count + 2)) / count)

    def doubt(self, decisions: np.ndarray, targets: np.ndarray, part: str) -> str | None:
        accuracy, guess, _ = self._weighted(decisions, targets)
        margin = min(2 * math.sqrt(guess * (1 - guess) / len(targets)), 0.05)
        if accuracy == 1 or accuracy > guess + margin:
            return None
        return (
            f"the model's accuracy on the {part} data, {accuracy:.1%}, is no better than guessing the "
            f"commonest class ({guess:.1%})"
        )

    def held_out(self, labels: np.ndarray, share: float, seed: int) -> np.ndarray:
        return held_out_rows(labels, share, seed)

    def head_sample(self, targets: np.ndarray) -> np.ndarray:
        """All instances of a small set, or else equally many from each class."""
        if len(targets) <= 1.25 * heads.SAMPLE:
            return np.arange(len(targets))
        # RandomState's stream never changes. No --seed is this large, so no split is related.
        order = np.random.RandomState(2**31).permutation(len(targets))
        classes = np.unique(targets)
        each = max(heads.SAMPLE // len(classes), 16 if len(classes) < 32 else 4)
        return np.sort(np.concatenate([order[targets[order] == c][:each] for c in classes]))

    def fitted_head(self, features: np.ndarray, targets: np.ndarray, loss: str) -> Weights:
        return heads.fitted_head(features, np.eye(len(self.labels))[targets], loss)

    def calibration(self, z: np.ndarray, targets: np.ndarray) -> Calibration | None:
        return fitted_calibration(z, targets) if (targets >= 0).any() else None

    def probabilities(self, z: Any, calibration: Calibration | None) -> Any:
        logits = calibration.logits(z) if calibration else z - z.max(1, keepdims=True)
        odds = z.__array_namespace__().exp(logits)
        return odds / odds.sum(1, keepdims=True)
