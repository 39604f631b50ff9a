"""A map from scores to probabilities that mean what they say, fitted on scores of unseen images."""

from typing import Any, NamedTuple

import numpy as np

BINS = 15


class Calibration(NamedTuple):
    """A score that is d below the largest gets the logit -sharpness d^power. So no order changes.

    With a power of 1, the sharpness is the inverse of a temperature. With `shifts`, each score z stands for
    a tag, and gets the logit sharpness z + shift.
    """

    sharpness: float
    power: float = 1.0
    shifts: tuple[float, ...] = ()

    def logits(self, z: Any) -> Any:
        """For arrays of NumPy or of JAX."""
        if self.shifts:
            return self.sharpness * z + np.array(self.shifts, z.dtype)[None]
        return -self.sharpness * (z.max(1, keepdims=True) - z) ** self.power


def fitted_calibration(z: np.ndarray, indices: np.ndarray, with_power: bool = True) -> Calibration:
    """By likelihood. Class -1 is left out."""
    import scipy.optimize  # Here, because it would slow every start.
    import scipy.special

    z, indices = z[indices >= 0].astype(float), indices[indices >= 0]
    unit = float(np.mean(z.max(1, keepdims=True) - z)) or 1.0
    # One imagined mistake keeps a sample without any from asking for certainty.
    doubt = 1 / (len(z) + 2)

    def loss(logs: np.ndarray) -> float:
        chances = scipy.special.log_softmax(Calibration(*np.exp(logs)).logits(z / unit), 1)
        fit = (1 - doubt) * chances[np.arange(len(z)), indices].sum() + doubt * np.partition(chances, -2, 1)[
            :, -2
        ].sum()
        return (2 * logs[1] ** 2 - fit) / len(z)  # A small sample keeps the power near 1.

    bounds = [(-7, 7), (-1.5, 1) if with_power else (0, 0)]
    sharpness, power = np.exp(scipy.optimize.minimize(loss, [1.0, 0.0], bounds=bounds).x).tolist()
    return Calibration(sharpness / unit**power, power)


def fitted_shifts(z: np.ndarray, is_set: np.ndarray) -> Calibration:
    """For tags, by likelihood."""
    import scipy.optimize  # Here, because it would slow every start.
    import scipy.special

    unit = float(np.abs(z).mean()) or 1.0
    scores = z.astype(float) / unit
    # Platt's targets: one imagined mistake of each kind keeps a sample without any from asking for certainty.
    yes, no = is_set.sum(0), (~is_set).sum(0)
    targets = np.where(is_set, (yes + 1) / (yes + 2), 1 / (no + 2))

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        sharpness, shifts = values[0], values[1:]
        logits = sharpness * scores + shifts
        slopes = scipy.special.expit(logits) - targets
        # The shifts are pulled together, so that a tag which is rare in the sample follows the others.
        apart = shifts - shifts.mean()
        total = np.sum(np.logaddexp(0, logits) - targets * logits) + apart @ apart / 2
        return total, np.append(np.sum(slopes * scores), slopes.sum(0) + apart)

    bounds = [(1e-3, 1e3), *[(None, None)] * z.shape[1]]
    found = scipy.optimize.minimize(loss, np.append(1.0, np.zeros(z.shape[1])), jac=True, bounds=bounds).x
    return Calibration(float(found[0]) / unit, shifts=tuple(found[1:].tolist()))


class Reliability(NamedTuple):
    """For each of 15 equal bins of the top probability that holds any instance."""

    counts: np.ndarray
    confidences: np.ndarray
    accuracies: np.ndarray

    @property
    def error(self) -> float:
        """The expected calibration error."""
        return float(np.average(np.abs(self.confidences - self.accuracies), weights=self.counts))


def reliability(probabilities: np.ndarray, indices: np.ndarray) -> Reliability:
    top = probabilities.max(1)
    bins = np.minimum((top * BINS).astype(int), BINS - 1)
    counts, *sums = (
        np.bincount(bins, weights) for weights in (None, top, probabilities.argmax(1) == indices)
    )
    return Reliability(counts[counts > 0], *(total[counts > 0] / counts[counts > 0] for total in sums))
