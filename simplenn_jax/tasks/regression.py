"""One or several numbers for each image. Targets and decisions are standardised."""

from typing import Any

import numpy as np

from simplenn_jax.base.errors import InputError, warn
from simplenn_jax.data.dataset import Dataset, required_labels
from simplenn_jax.data.kinds import REGRESSION
from simplenn_jax.tasks.task import Figures, Metric, Task, Units

_LEAST_R2 = 0.02


def _values(data: Dataset) -> np.ndarray:
    return required_labels(data).reshape(len(data), -1)


def _r2(decisions: np.ndarray, targets: np.ndarray) -> float | None:
    """The mean over the outputs whose targets vary."""
    varies = np.ptp(targets, axis=0) > 0
    errors = np.mean(np.square(decisions - targets, dtype=float), 0)
    return float(np.mean(1 - errors[varies] / targets.var(0, float)[varies])) if varies.any() else None


class Regression(Task):
    name = REGRESSION
    metrics = Metric("r2"), Metric("mean_absolute_error", lower_is_better=True)

    @classmethod
    def for_data(cls, data: Dataset) -> Task:
        values = _values(data)
        width = values.shape[1]
        names = np.array(data.label_names or (["value"] if width == 1 else range(width)))
        ranges = np.ptp(values, axis=0)
        if (ranges == 0).any():
            warn(f"the target {names[ranges.argmin()].item()!r} is the same for every image")
        # Dividing first keeps the squares of very large and very small numbers in range.
        spread = ranges * ((values - values[0]) / np.where(ranges, ranges, 1)).std(0)
        return cls(
            names, units=Units(tuple(values.mean(0).tolist()), tuple(np.where(ranges, spread, 1).tolist()))
        )

    def _places(self, data: Dataset) -> list[int] | None:
        """Of our outputs among the data's columns. Without names, they are in our order."""
        ours, theirs = self.labels.astype(str).tolist(), data.label_names or ()
        if set(ours) <= set(theirs):
            return [theirs.index(name) for name in ours]
        is_nameless = not theirs or len(ours) == 1 or self.labels.dtype.kind != "U"
        return list(range(len(ours))) if is_nameless and _values(data).shape[1] == len(ours) else None

    def knows(self, data: Dataset) -> bool:
        return data.task == self.name and self._places(data) is not None

    def targets(self, data: Dataset, part: str) -> np.ndarray:
        assert self.units is not None
        if (places := self._places(data)) is None:
            theirs = data.label_names or f"{_values(data).shape[1]} for each image"
            raise InputError(
                f"the model gives the numbers {self.labels.tolist()}, but the {part} data has {theirs}"
            )
        return (_values(data)[:, places] - self.units.centre) / self.units.spread

    def decoded(self, decisions: np.ndarray) -> np.ndarray:
        assert self.units is not None
        values = decisions.astype(float) * self.units.spread + self.units.centre
        return values[:, 0] if len(self.labels) == 1 else values

    def _errors(self, decisions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        assert self.units is not None
        return np.abs(decisions - targets).mean(0, float) * self.units.spread

    def figures(self, decisions: np.ndarray, targets: np.ndarray) -> Figures:
        return {
            "r2": _r2(decisions, targets),
            "mean_absolute_error": float(self._errors(decisions, targets).mean()),
        }

    def doubt(self, decisions: np.ndarray, targets: np.ndarray, part: str) -> str | None:
        if (r2 := _r2(decisions, targets)) is None or r2 > _LEAST_R2:
            return None
        return f"the model's R2 on the {part} data, {r2:.2g}, is no better than guessing the mean"

    def by_output(self, decisions: np.ndarray, targets: np.ndarray) -> list[dict[str, Any]]:
        errors = self._errors(decisions, targets).tolist()
        return [
            {
                "label": label,
                "count": len(targets),
                "r2": _r2(decisions[:, [i]], targets[:, [i]]),
                "mean_absolute_error": errors[i],
            }
            for i, label in enumerate(self.labels.tolist())
        ]
