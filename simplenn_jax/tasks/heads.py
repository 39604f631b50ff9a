"""A new head's first weights: a linear model on the features of some training images.

With a random head, the first steps would wreck the features in order to serve it.
"""

import math
from typing import NamedTuple

import numpy as np

from simplenn_jax.base.trees import PyTree
from simplenn_jax.models.network.layer import Weights

_LEAST_SAMPLE, _PER_CLASS, _FOLDS = 256, 16, 5


def head_sample(indices: np.ndarray) -> np.ndarray:
    """The places of all instances of a small set, or else of equally many from each class."""
    # RandomState, because NumPy promises that its stream never changes. No --seed is this large, so the
    # sample is unrelated to any split.
    order, classes = np.random.RandomState(2**31).permutation(len(indices)), np.unique(indices)
    if len(indices) <= 1.25 * _LEAST_SAMPLE:
        return np.arange(len(indices))
    each = max(_LEAST_SAMPLE // len(classes), _PER_CLASS if len(classes) < 32 else 4)
    return np.sort(np.concatenate([order[indices[order] == c][:each] for c in classes]))


def fitted_head(features: np.ndarray, indices: np.ndarray, classes: int, loss: str) -> Weights:
    """The minimiser of the loss with C = 1."""
    import scipy.optimize  # Here, because it would slow every start.
    import scipy.special

    x = np.pad(
        features.reshape(len(features), math.prod(features.shape[1:])).astype(float),
        [(0, 0), (0, 1)],
        constant_values=1,
    )
    targets = np.eye(classes)[indices]
    if loss == "mse":
        w = x.T @ np.linalg.solve(x @ x.T + np.eye(len(x)) / 2, targets)
        return Weights(w[:-1], w[-1])

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        w = flat.reshape(-1, classes)
        logs = scipy.special.log_softmax(x @ w, 1)
        return flat @ flat / 2 - np.sum(targets * logs), (w + x.T @ (np.exp(logs) - targets)).ravel()

    start = np.zeros(x.shape[1] * classes)
    w = scipy.optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options={"maxiter": 60}).x
    return Weights(w.reshape(-1, classes)[:-1], w[-classes:])


class NewHead(NamedTuple):
    place: int  # Among the layers.
    rows: np.ndarray  # The sample's places in the training data.
    features: np.ndarray
    indices: np.ndarray
    loss: str

    def fitted(self, params: PyTree, mask: np.ndarray) -> PyTree:
        """`params` with a head that is fitted to those of the sample that `mask` allows."""
        used, old = mask[self.rows], params[self.place].bias
        head = fitted_head(self.features[used], self.indices[used], len(old), self.loss)
        return (
            *params[: self.place],
            Weights(*(w.astype(old.dtype) for w in head)),
            *params[self.place + 1 :],
        )


def held_out_scores(features: np.ndarray, indices: np.ndarray, classes: int, loss: str) -> np.ndarray:
    """Of such a head, by cross-validation."""
    x, folds = features.reshape(len(features), -1), np.argsort(np.argsort(indices, kind="stable")) % _FOLDS
    z = np.empty((len(x), classes))
    for held in (folds == fold for fold in range(_FOLDS)):
        kernel, bias = fitted_head(x[~held], indices[~held], classes, loss)
        z[held] = x[held] @ kernel + bias
    return z
