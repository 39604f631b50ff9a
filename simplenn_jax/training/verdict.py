"""Saying so when a run has learnt nothing, with the likely cause."""

import math
from typing import NamedTuple

import numpy as np

# A run that ends at over this many times its first f has diverged.
DIVERGENCE = 10
_FEW_STEPS = 20


class Measures(NamedTuple):
    f: float
    loss: float  # The mean, without the regulariser.
    accuracy: float | None  # None unless the targets are classes.
    commonest: float | None  # The accuracy of always guessing the commonest class.


def commonest_share(labels: np.ndarray) -> float:
    return float(np.unique(labels, return_counts=True)[1].max() / len(labels))


def is_guessing(accuracy: float, commonest: float, count: int) -> bool:
    """Whether an accuracy on `count` instances is within two standard errors, or 5 points, of guessing."""
    return accuracy < 1 and accuracy <= commonest + min(
        2 * math.sqrt(commonest * (1 - commonest) / count), 0.05
    )


def no_better(part: str, accuracy: float, commonest: float) -> str:
    return (
        f"the model's accuracy on the {part} data, {accuracy:.1%}, is no better than guessing the "
        f"commonest class ({commonest:.1%})"
    )


def on_other_data(part: str, accuracy: float | None, commonest: float | None, count: int) -> str | None:
    if accuracy is None or commonest is None or not is_guessing(accuracy, commonest, count):
        return None
    cause = "check that both parts have the same labels and scale, or add data or augmentation (--shift)"
    return f"{no_better(part, accuracy, commonest)}, although it learnt the training data; {cause}"


def doubt(first: Measures, last: Measures, count: int, steps: int, C: float, advice: str) -> str | None:
    """What is wrong with the outcome on `count` training instances, if anything. `advice` is the solver's."""
    if last.f > first.f + 1e-3 * abs(first.f):
        return f"f rose from {first.f:.3g} to {last.f:.3g}, so the model is worse than it began; {advice}"
    if (
        last.accuracy is None
        or last.commonest is None
        or not is_guessing(last.accuracy, last.commonest, count)
    ):
        return None
    # Either the weights were shrunk, or shrinking them is nearly all that the solver has to gain.
    if last.f - last.loss < (first.f - first.loss) / 2 or last.f > 2 * last.loss:
        cause = f"the regulariser is too strong for this data and network, so raise --C from {C:g}"
    elif steps < _FEW_STEPS:
        cause = f"it took only {steps} steps, so raise the limit (--time_max, --epoch_max or --iter_max)"
    else:
        cause = f"check the labels and the images with `simplenn data`; {advice}"
    return f"{no_better('training', last.accuracy, last.commonest)}: {cause}, or let `simplenn auto` choose"
