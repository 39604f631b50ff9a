"""A map from scores to probabilities that mean what they say, fitted on scores of unseen images."""

from typing import Any, NamedTuple

import numpy as np

BINS = 15


class Calibration(NamedTuple):
    """A score that is d below the largest gets the logit -sharpness d^power. So no order changes.

    With a power of 1, the sharpness is the inverse of a temperature.
    """

    sharpness: float
    power: float = 1.0

    def logits(self, z: Any) -> Any:
        """For arrays of NumPy or of JAX."""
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
