"""A model's predictions for a data set, as a table and as figures. Many scores stay on the disk."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from simplenn_jax.base.errors import notice
from simplenn_jax.base.mapped import collected, release
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.tasks.classification import Classification, top_k_hits
from simplenn_jax.tasks.task import Metric
from simplenn_jax.trained.model import Model

_ROWS = 256


class Predictions:
    def __init__(self, model: Model, data: Dataset) -> None:
        images = model.as_trained(data)
        self._model = model
        self._names = data.names
        self._z = collected((len(data), len(model.labels)), np.float64, model.score_blocks(images))
        self._task = task = model.meaning
        self._decisions = np.concatenate([task.decided(z, model.calibration) for _, z in self._blocks()])
        self._targets = None
        if data.labels is not None and task.knows(data):
            self._targets = task.targets(data, "test")
            self._copies = model.copies(images)
        elif data.labels is not None:
            example = (data.label_names or data.labels)[0]
            notice(f"the model knows none of the data's labels, such as {example}, so they are not scored")

    def _blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        for start in range(0, len(self._z), _ROWS):
            yield slice(start, start + _ROWS), np.array(self._z[start : start + _ROWS])
            release(self._z)

    @property
    def are_scored(self) -> bool:
        return self._targets is not None

    def header(self) -> list[str]:
        first = "instance" if self._names is None else "file"
        return [first, *self._task.columns()]

    def rows(self) -> Iterator[list[Any]]:
        for part, z in self._blocks():
            names = range(len(self._z))[part] if self._names is None else self._names[part].tolist()
            for name, cells in zip(names, self._task.cells(z, self._model.calibration), strict=True):
                yield [name, *cells]

    def report(self, top_k: int | None) -> dict[str, Any]:
        """What `--json` prints. Copies of training images count only where there are no other images."""
        task, first = self._task, self._task.metrics[0].name
        if self._targets is None:
            return {first: None, "count": len(self._z), "labels": task.decoded(self._decisions).tolist()}
        counted = ~self._copies | self._copies.all()
        decisions, targets = self._decisions[counted], self._targets[counted]
        report = task.figures(decisions, targets) | {"count": len(targets), "copies": int(self._copies.sum())}
        if self._copies.any():
            report[f"{first}_with_copies"] = task.figures(self._decisions, self._targets)[first]
        if top_k:
            hits = np.concatenate([top_k_hits(z, self._targets[part], top_k) for part, z in self._blocks()])
            report["top_k_accuracy"] = float(hits[counted].mean())
        outputs = task.by_output(decisions, targets)
        if not isinstance(task, Classification):
            return report | {"outputs": outputs}
        classes = [{"label": c["label"], "count": c["count"], "accuracy": c["recall"]} for c in outputs]
        return report | {"classes": classes, "confusion": task.confusion(decisions, targets).tolist()}


def table_of_outputs(outputs: list[dict[str, Any]]) -> tuple[list[str], list[list[Any]]]:
    """The header and the rows for people, from what `Task.by_output` gives."""
    names = [name for name in outputs[0] if name not in ("label", "count")]
    metrics = [Metric(name, is_share=name in ("precision", "recall", "f1")) for name in names]
    rows = [[row["label"], row["count"], *(m.text(row[m.name]) for m in metrics)] for row in outputs]
    return ["", "images", *(metric.title for metric in metrics)], rows
