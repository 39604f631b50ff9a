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
    balanced: float | None = None  # The mean of the classes' accuracies; None if they are equally large.
    classes: int = 0  # Those that occur.
    loss_error: float = 0.0  # The standard error of `loss`.
    count: float = 0.0  # The instances behind `accuracy`.
    balanced_count: float = 0.0  # As many instances as would give an accuracy as sure as `balanced`.

    def as_weighted(self, equally: bool) -> "Measures":
        """Where classes weigh `equally`, it is the balanced accuracy that must beat guessing."""
        return (
            self._replace(accuracy=self.balanced, commonest=1 / self.classes, count=self.balanced_count)
            if equally and self.balanced is not None
            else self
        )


def measures(
    f: float, loss: float, right: np.ndarray | None, shares: np.ndarray | None, count: int
) -> Measures:
    """`right` and `shares` are by class, as shares of all `count` instances."""
    if right is None or shares is None:
        return Measures(f, loss, None, None)
    right, sizes = (np.rint(np.asarray(values, float) * count) for values in (right, shares))
    right, sizes = right[sizes > 0], sizes[sizes > 0]
    balanced = float(np.mean(right / sizes)) if len(set(sizes)) > 1 else None
    accuracy, commonest = float(right.sum() / count), float(sizes.max(initial=0) / count)
    balanced_count = len(sizes) ** 2 / float(np.sum(1 / sizes) or 1)
    return Measures(
        f, loss, accuracy, commonest, balanced, len(sizes), count=count, balanced_count=balanced_count
    )


def measures_of(predicted: np.ndarray, indices: np.ndarray) -> Measures:
    """From class indices, of which -1 is always wrong."""
    known = indices[indices >= 0]
    right, sizes = np.bincount(known, (predicted == indices)[indices >= 0]), np.bincount(known)
    return measures(math.nan, math.nan, right / len(indices), sizes / len(indices), len(indices))


def merit(found: Measures) -> float:
    """What validation compares: the accuracy, or else minus the loss."""
    return -found.loss if found.accuracy is None else found.accuracy


def is_surely_worse(found: Measures, best_merit: float, best_loss_error: float) -> bool:
    """Whether `found` falls short of the best validation so far by over two standard errors."""
    if found.accuracy is None:
        return not merit(found) >= best_merit - 2 * best_loss_error
    # Agresti and Caffo add a hit and a miss to each side, which keeps the test honest on few instances.
    size = found.count + 2
    best, last = ((share * found.count + 1) / size for share in (best_merit, found.accuracy))
    return best - last > 2 * math.sqrt((best * (1 - best) + last * (1 - last)) / size)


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


def on_other_data(part: str, found: Measures, count: int) -> str | None:
    accuracy, commonest = found.accuracy, found.commonest
    if accuracy is None or commonest is None or not is_guessing(accuracy, commonest, count):
        return None
    cause = "check that both parts have the same labels and scale, or add data or augmentation (--shift)"
    return f"{no_better(part, accuracy, commonest)}, although it learnt the training data; {cause}"


def doubt(
    first: Measures, last: Measures, count: int, steps: int, C: float, advice: str, sampled: bool = False
) -> str | None:
    """What is wrong with the outcome on `count` training instances, if anything. `advice` is the solver's."""
    # From a good start, f on a small sample can rise by chance.
    if last.f > first.f + (2 / math.sqrt(count) if sampled else 1e-3) * abs(first.f):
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
