"""A linear model on a network's features."""

import math

import numpy as np
from threadpoolctl import threadpool_limits

from simplenn_jax.models.network.layer import Weights

# A new head is first fitted to about this many instances.
SAMPLE = 256


def fitted_head(features: np.ndarray, targets: np.ndarray, loss: str) -> Weights:
    """The minimiser of the loss with C = 1, for `targets` (n, outputs)."""
    import scipy.optimize  # Here, because it would slow every start.
    import scipy.special

    rows = features.reshape(len(features), math.prod(features.shape[1:])).astype(float)
    x = np.pad(rows, [(0, 0), (0, 1)], constant_values=1)
    shape = x.shape[1], targets.shape[1]

    def cross_entropy(flat: np.ndarray) -> tuple[float, np.ndarray]:
        w = flat.reshape(shape)
        logs = scipy.special.log_softmax(x @ w, 1)
        return flat @ flat / 2 - np.sum(targets * logs), (w + x.T @ (np.exp(logs) - targets)).ravel()

    with threadpool_limits(1, "blas"):  # The rounding depends on the number of threads.
        if loss == "mse":
            w = x.T @ np.linalg.solve(x @ x.T + np.eye(len(x)) / 2, targets)
        else:
            options = {"jac": True, "method": "L-BFGS-B", "options": {"maxiter": 60}}
            w = scipy.optimize.minimize(cross_entropy, np.zeros(math.prod(shape)), **options).x.reshape(shape)
    return Weights(w[:-1], w[-1])
