"""How a model does on images that it has not learnt from: by output, by mistake, and by threshold."""

from typing import Any, NamedTuple

import numpy as np

from simplenn_jax.base.mapped import gathered
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.store.held_out import HeldOut
from simplenn_jax.tasks.classification import Classification
from simplenn_jax.tasks.task import Figures, ratio
from simplenn_jax.trained.model import Model

_SHOWN = 24
_THRESHOLDS = (0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95)


class Mistake(NamedTuple):
    name: str
    image: np.ndarray
    truth: str
    given: str
    chance: float | None  # That the model gave its class.


class Roc(NamedTuple):
    """For the second of two classes."""

    label: Any
    false_alarms: np.ndarray
    hits: np.ndarray
    thresholds: list[dict[str, float | None]]

    @property
    def area(self) -> float:
        return float(np.trapezoid(self.hits, self.false_alarms))


class Report(NamedTuple):
    method: str
    images: int
    figures: Figures
    outputs: list[dict[str, Any]]
    mistakes: list[Mistake]
    confusion: np.ndarray | None
    roc: Roc | None
    numbers: tuple[np.ndarray, np.ndarray] | None  # Of a regression: the true ones, and the predicted ones.

    @property
    def summary(self) -> dict[str, Any]:
        found = {"method": self.method, "count": self.images, **self.figures, "outputs": self.outputs}
        found["mistakes"] = [mistake.name for mistake in self.mistakes]
        if self.confusion is not None:
            found["confusion"] = self.confusion.tolist()
        return found | ({"auc": self.roc.area, "thresholds": self.roc.thresholds} if self.roc else {})


def roc_of(label: Any, leads: np.ndarray, chances: np.ndarray, is_true: np.ndarray) -> Roc | None:
    """`leads` order the instances as their `chances` do, but are not rounded to 0 and 1."""
    yes, no = is_true.sum(), (~is_true).sum()
    if not (yes and no):
        return None
    _, ranks = np.unique(-leads, return_inverse=True)
    hits, false_alarms = (np.append(0, np.bincount(ranks, kind).cumsum()) for kind in (is_true, ~is_true))
    thresholds = [
        {
            "threshold": threshold,
            "recall": ratio(np.sum(is_true & (chances >= threshold)), yes),
            "specificity": ratio(np.sum(~is_true & (chances < threshold)), no),
            "precision": ratio(np.sum(is_true & (chances >= threshold)), np.sum(chances >= threshold)),
        }
        for threshold in _THRESHOLDS
    ]
    return Roc(label, false_alarms / no, hits / yes, thresholds)


def _mistakes(model: Model, held: HeldOut, part: Dataset, places: np.ndarray) -> list[Mistake]:
    task = model.meaning
    misses = task.misses(held.z, held.targets, model.calibration)
    worst = np.argsort(-misses, kind="stable")[: min(_SHOWN, np.sum(misses > 0))]
    if not len(worst):
        return []
    rows, z = held.rows[worst], held.z[worst]
    names = (
        [f"instance {place}" for place in places[rows]] if part.names is None else part.names[rows].tolist()
    )
    chances = model.probabilities(z).max(1).tolist() if isinstance(task, Classification) else [None] * len(z)
    texts = task.texts(held.targets[worst]), task.texts(task.decided(z, model.calibration))
    return list(map(Mistake, names, gathered(part.images, rows), *texts, chances))


def report_of(model: Model, held: HeldOut, part: Dataset, places: np.ndarray) -> Report:
    """`held` has scores for some rows of `part`, whose instances have these `places` in their data."""
    task, z, targets = model.meaning, held.z, held.targets
    decisions = task.decided(z, model.calibration)
    confusion = task.confusion(decisions, targets) if isinstance(task, Classification) else None
    roc = None
    if confusion is not None and len(confusion) == 2:
        known = z[targets >= 0]
        chances = model.probabilities(known)[:, 1]
        roc = roc_of(model.labels[1].item(), known[:, 1] - known[:, 0], chances, targets[targets >= 0] == 1)
    true, predicted = (task.decoded(each).reshape(len(z), -1) for each in (targets, decisions))
    return Report(
        held.method,
        len(z),
        task.figures(decisions, targets),
        task.by_output(decisions, targets),
        _mistakes(model, held, part, places),
        confusion,
        roc,
        (true, predicted) if model.units else None,
    )
