"""A classifier's predictions for a data set, as a table and as figures. Many scores stay on the disk."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from simplenn_jax.base.errors import notice
from simplenn_jax.base.mapped import collected, release
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.data.labels import places_among
from simplenn_jax.tasks.classification import top_k_hits
from simplenn_jax.trained.model import Model

_ROWS = 256


class Predictions:
    def __init__(self, model: Model, data: Dataset) -> None:
        images = model.as_trained(data)
        self._model = model
        self._names = data.names
        self._z = collected((len(data), len(model.labels)), np.float64, model.score_blocks(images))
        self._decisions = np.concatenate([z.argmax(1) for _, z in self._blocks()])
        self._targets = None
        if data.labels is not None and (places_among(data.labels, model.labels) >= 0).any():
            self._targets = model.meaning.targets(data.labels, "test")
            self._copies = model.copies(images)
        elif data.labels is not None:
            notice(
                f"the model knows none of the data's labels, such as {data.labels[0]}, so they are not scored"
            )

    def _blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        for start in range(0, len(self._z), _ROWS):
            yield slice(start, start + _ROWS), np.array(self._z[start : start + _ROWS])
            release(self._z)

    @property
    def are_scored(self) -> bool:
        return self._targets is not None

    def header(self) -> list[str]:
        first = "instance" if self._names is None else "file"
        return [first, "label", *(f"p({label})" for label in self._model.labels.tolist())]

    def rows(self) -> Iterator[list[Any]]:
        for part, z in self._blocks():
            names = range(len(self._z))[part] if self._names is None else self._names[part].tolist()
            labels = self._model.labels[self._decisions[part]].tolist()
            for name, label, chances in zip(
                names, labels, self._model.probabilities(z).round(8), strict=True
            ):
                yield [name, label, *chances.tolist()]

    def report(self, top_k: int | None) -> dict[str, Any]:
        """What `--json` prints. Copies of training images count only where there are no other images."""
        if self._targets is None:
            return {
                "accuracy": None,
                "count": len(self._z),
                "labels": self._model.labels[self._decisions].tolist(),
            }
        task, counted = self._model.meaning, ~self._copies | self._copies.all()
        decisions, targets = self._decisions[counted], self._targets[counted]
        report = task.figures(decisions, targets) | {"count": len(targets), "copies": int(self._copies.sum())}
        if self._copies.any():
            report["accuracy_with_copies"] = task.figures(self._decisions, self._targets)["accuracy"]
        if top_k:
            hits = np.concatenate([top_k_hits(z, self._targets[part], top_k) for part, z in self._blocks()])
            report["top_k_accuracy"] = float(hits[counted].mean())
        return report | _by_class(self._model.labels, decisions, targets)


def _by_class(labels: np.ndarray, decisions: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
    """Accuracy by class, and the confusion matrix with a row for each true class. Index -1 is left out."""
    confusion = np.zeros((len(labels), len(labels)), int)
    np.add.at(confusion, (targets[targets >= 0], decisions[targets >= 0]), 1)
    rows = zip(labels.tolist(), confusion.sum(1).tolist(), confusion.diagonal().tolist(), strict=True)
    classes = [{"label": label, "count": n, "accuracy": right / n if n else None} for label, n, right in rows]
    return {"classes": classes, "confusion": confusion.tolist()}
