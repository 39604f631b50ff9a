"""One class for each image. Targets and decisions are class indices, and -1 is a class that is unknown."""

import dataclasses
import math
from typing import Any

import numpy as np

from simplenn_jax.data.dataset import Dataset, held_out_rows, required_labels
from simplenn_jax.data.labels import class_indices, classes_of, places_among
from simplenn_jax.objective.objective import Objective
from simplenn_jax.tasks import heads
from simplenn_jax.tasks.calibration import Calibration, fitted_calibration
from simplenn_jax.tasks.task import Figures, Merit, Metric, Task, ratio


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
    losses = "mse", "cross-entropy"
    survives_shifts = True

    @classmethod
    def for_data(cls, data: Dataset) -> Task:
        return cls(classes_of(required_labels(data)))

    def targets(self, data: Dataset, part: str) -> np.ndarray:
        return class_indices(required_labels(data), self.labels, part)

    def knows(self, data: Dataset) -> bool:
        return data.task == self.name and bool((places_among(required_labels(data), self.labels) >= 0).any())

    @staticmethod
    def decisions(z: Any) -> Any:
        return z.argmax(1)

    def margins(self, z: np.ndarray, calibration: Calibration | None) -> np.ndarray:
        return z.max(1) - np.partition(z, -2, 1)[:, -2]

    def decoded(self, decisions: np.ndarray) -> np.ndarray:
        return self.labels[decisions]

    def figures(self, decisions: np.ndarray, targets: np.ndarray) -> Figures:
        """The balanced accuracy is the mean of the classes' accuracies; None if they are equally large."""
        right, sizes = _by_class(decisions, targets)
        balanced = float(np.mean(right / sizes)) if len(set(sizes)) > 1 else None
        return {"accuracy": float(right.sum() / len(targets)), "balanced_accuracy": balanced}

    def _class_weights(self, targets: np.ndarray) -> np.ndarray:
        counts = np.bincount(targets, minlength=len(self.labels))
        return len(targets) / np.count_nonzero(counts) / np.where(counts, counts, len(targets))

    def with_loss(self, objective: Objective, targets: np.ndarray) -> Objective:
        return (
            dataclasses.replace(objective, class_weights=self._class_weights(targets))
            if self.balance
            else objective
        )

    def weights(self, targets: np.ndarray) -> np.ndarray:
        return self._class_weights(targets)[targets] if self.balance else np.ones(len(targets))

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

    def wanted_outputs(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, None] == np.arange(len(self.labels))

    def sharpening(self, z: np.ndarray, targets: np.ndarray) -> tuple[float, Any]:
        return fitted_calibration(z, targets, with_power=False).sharpness, 0.0

    def columns(self) -> list[str]:
        return ["label", *(f"p({label})" for label in self.labels.tolist())]

    def cells(self, z: np.ndarray, calibration: Calibration | None) -> list[list[Any]]:
        pairs = zip(
            self.labels[z.argmax(1)].tolist(),
            self.probabilities(z, calibration).round(8).tolist(),
            strict=True,
        )
        return [[label, *chances] for label, chances in pairs]

    def texts(self, decisions: np.ndarray) -> list[str]:
        return np.append(self.labels.astype(str), "an unknown class")[decisions].tolist()

    def misses(self, z: np.ndarray, targets: np.ndarray, calibration: Calibration | None) -> np.ndarray:
        chances = self.probabilities(z, calibration)
        return chances.max(1) - (chances * self.wanted_outputs(targets)).sum(1)

    def confusion(self, decisions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """With a row for each true class. An unknown one is left out."""
        counts = np.zeros((len(self.labels),) * 2, int)
        np.add.at(counts, (targets[targets >= 0], decisions[targets >= 0]), 1)
        return counts

    def by_output(self, decisions: np.ndarray, targets: np.ndarray) -> list[dict[str, Any]]:
        counts = self.confusion(decisions, targets)
        given = np.bincount(decisions, minlength=len(self.labels))
        rows = zip(self.labels.tolist(), counts.sum(1).tolist(), given, counts.diagonal(), strict=True)
        return [
            {"label": label, "count": count, "precision": ratio(right, named), "recall": ratio(right, count)}
            for label, count, named, right in rows
        ]

    def calibration(self, z: np.ndarray, targets: np.ndarray) -> Calibration | None:
        return fitted_calibration(z, targets) if (targets >= 0).any() else None

    def probabilities(self, z: Any, calibration: Calibration | None) -> Any:
        logits = calibration.logits(z) if calibration else z - z.max(1, keepdims=True)
        odds = z.__array_namespace__().exp(logits)
        return odds / odds.sum(1, keepdims=True)
