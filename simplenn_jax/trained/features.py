"""The outputs of a trained network's first layers, and a new head that is fitted to them.

With a random head, the first steps would wreck the features in order to serve it.
"""

from typing import NamedTuple

import numpy as np

from simplenn_jax.base.mapped import collected, gathered
from simplenn_jax.base.trees import PyTree, dtype_of
from simplenn_jax.config.config import Config
from simplenn_jax.models.network.freezing import back, front, head_place
from simplenn_jax.models.network.layer import Weights
from simplenn_jax.tasks.task import Task
from simplenn_jax.trained.inputs import Inputs
from simplenn_jax.trained.model import Model
from simplenn_jax.trained.outputs import outputs_in_blocks

_FOLDS = 5


def features_of(config: Config, model: Model, depth: int, images: np.ndarray) -> np.ndarray:
    """The outputs of the first `depth` layers."""
    net, params = front(model.net, model.params, depth)
    parts = outputs_in_blocks(net, params, images, model.preprocessing, bfloat16=config.hardware.bfloat16)
    return collected((len(images), *back(model.net, depth).input_shape), dtype_of(params), parts)


def training_features(
    config: Config, inputs: Inputs, model: Model, depth: int, rows: np.ndarray
) -> np.ndarray:
    """For the training images at `rows`, which are in order."""
    whole, key = (depth, np.arange(len(inputs.train)).tobytes()), (depth, rows.tobytes())
    if key not in inputs.features and whole in inputs.features:
        return gathered(inputs.features[whole], rows)
    if key not in inputs.features:
        images = inputs.train.images if key == whole else gathered(inputs.train.images, rows)
        inputs.features[key] = features_of(config, model, depth, images)
    return inputs.features[key]


class NewHead(NamedTuple):
    """A sample of the training data, as the last layer sees it."""

    task: Task
    loss: str
    rows: np.ndarray  # The sample's places in the training data.
    features: np.ndarray
    targets: np.ndarray

    @staticmethod
    def of(config: Config, inputs: Inputs, model: Model) -> "NewHead":
        rows = inputs.task.head_sample(targets := inputs.targets)
        features = training_features(config, inputs, model, head_place(model.net), rows)
        return NewHead(inputs.task, config.learning.loss, rows, features, targets[rows])

    def _weights(self, used: np.ndarray) -> Weights:
        return self.task.fitted_head(self.features[used], self.targets[used], self.loss)

    def fitted(self, params: PyTree, place: int, mask: np.ndarray) -> PyTree:
        """`params` with a head at `place`, fitted to those training instances that `mask` allows."""
        head = Weights(*(array.astype(dtype_of(params)) for array in self._weights(mask[self.rows])))
        return (*params[:place], head, *params[place + 1 :])

    def held_out_scores(self) -> np.ndarray:
        """By cross-validation."""
        x = self.features.reshape(len(self.rows), -1)
        order = np.argsort(self.targets.reshape(len(x), -1)[:, 0], kind="stable")
        folds = np.argsort(order) % _FOLDS
        z = np.empty((len(x), len(self.task.labels)))
        for held in (folds == fold for fold in range(_FOLDS)):
            kernel, bias = self._weights(~held)
            z[held] = x[held] @ kernel + bias
        return z
