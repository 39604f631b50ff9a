"""How well a model will do on new images, with a 95% interval, from images that it has not learnt."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from simplenn_jax.tasks.task import Metric, Task

_TAIL, _MOST_BLOCKS = 0.025, 100
# So many imagined mistakes each take a whole group. With few real ones, the groups then count as the sample.
_IMAGINED = 2
VALIDATION = "validation"
# Any other method scores stand-ins for the model, whose mistakes also depend on one another. That multiplies
# the variance by up to about this much; docs/auto.md has the measurement.
_STAND_IN = 1.75


def _jackknife_variance(values: list[float]) -> float:
    return (len(values) - 1) * float(np.var(values))


def _share_interval(
    share: float, without: list[float], sizes: np.ndarray, doubt: float
) -> tuple[float, float]:
    """Clopper and Pearson's, for as many instances as the groups are worth (Korn and Graubard)."""
    import scipy.special  # Here, because it would slow every start.

    count, largest = int(sizes.sum()), float(np.sum(sizes**2) / sizes.sum())
    mistakes = min(share, 1 - share) * len(sizes)
    seen = count * _jackknife_variance(without) / (share * (1 - share)) if 0 < share < 1 else 1
    worth = count / doubt / max((mistakes * seen + _IMAGINED * largest) / (mistakes + _IMAGINED), 1)
    right, wrong = share * worth, (1 - share) * worth
    low = scipy.special.betaincinv(right, wrong + 1, _TAIL) if right else 0
    high = scipy.special.betaincinv(right + 1, wrong, 1 - _TAIL) if wrong else 1
    return float(low), float(high)


def _error_interval(metric: Metric, value: float, without: list[float], doubt: float) -> tuple[float, float]:
    """Student's, for the logarithm of the distance from the best value, which is 0 or else 1."""
    import scipy.special  # Here, because it would slow every start.

    best = 0 if metric.lower_is_better else 1
    logs = [math.log(max(abs(best - other), 1e-300)) for other in without]
    reach = scipy.special.stdtrit(len(logs) - 1, 1 - _TAIL) * math.sqrt(doubt * _jackknife_variance(logs))
    low, high = sorted(best + (value - best) * math.exp(sign * min(reach, 30)) for sign in (-1, 1))
    return low, high


def estimate_of(
    task: Task, decisions: np.ndarray, targets: np.ndarray, groups: np.ndarray, method: str
) -> dict[str, Any] | None:
    """Of the task's first metric. None where the instances are too few to tell it."""
    metric = task.metrics[0]
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        return None
    blocks = members % _MOST_BLOCKS
    masks = [blocks >= 0, *(blocks != block for block in np.unique(blocks))]
    value, *others = (task.figures(decisions[mask], targets[mask])[metric.name] for mask in masks)
    without = [other for other in others if other is not None]
    if value is None or len(without) < 2:
        return None
    doubt = 1 if method == VALIDATION else _STAND_IN
    low, high = (
        _share_interval(value, without, sizes, doubt)
        if metric.is_share
        else _error_interval(metric, value, without, doubt)
    )
    return {"metric": metric.name, "value": value, "low": low, "high": high, "method": method}


def in_words(estimate: Mapping[str, Any], metric: Metric) -> str:
    value, low, high = (
        f"{estimate[key]:.1%}" if metric.is_share else f"{estimate[key]:.3g}"
        for key in ("value", "low", "high")
    )
    return (
        f"expected {metric.title} on new images like these: {value}, and with 95% confidence between "
        f"{low} and {high} (by {estimate['method']})"
    )
