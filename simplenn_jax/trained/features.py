"""The outputs of a trained network's first layers, and a new head that is fitted to them.

With a random head, the first steps would wreck the features in order to serve it.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from simplenn_jax.base.backend import current_backend
from simplenn_jax.base.mapped import collected, gathered, in_blocks
from simplenn_jax.base.trees import PyTree, dtype_of
from simplenn_jax.config.config import Config
from simplenn_jax.data.copies import digests_of
from simplenn_jax.data.store import digest, remembered
from simplenn_jax.models.network.description import describe
from simplenn_jax.models.network.freezing import back, front, head_place
from simplenn_jax.models.network.layer import Weights
from simplenn_jax.models.network.network import Network
from simplenn_jax.store.record import environment
from simplenn_jax.tasks import heads
from simplenn_jax.tasks.task import Task
from simplenn_jax.trained.inputs import Inputs
from simplenn_jax.trained.model import Model, params_sha256
from simplenn_jax.trained.outputs import outputs_in_blocks, scaling_of


def _cache_key(config: Config, model: Model, net: Network, params: PyTree) -> tuple[Any, ...]:
    """All that can change a bit of the features."""
    scaling = scaling_of(model.preprocessing, dtype_of(params))
    numerics = config.hardware.bfloat16, current_backend(), environment()
    return describe(net), params_sha256((params, scaling)), numerics


def features_of(config: Config, model: Model, depth: int, images: np.ndarray) -> np.ndarray:
    """The outputs of the first `depth` layers. The cache keeps those for a pretrained network's head."""
    net, params = front(model.net, model.params, depth)
    shape = len(images), *back(model.net, depth).input_shape

    def computed(images: np.ndarray) -> Iterator[np.ndarray]:
        return outputs_in_blocks(net, params, images, model.preprocessing, bfloat16=config.hardware.bfloat16)

    if model.pretrained is None or depth != head_place(model.net):
        return collected(shape, dtype_of(params), computed(images))

    def missing(rows: np.ndarray) -> Iterator[np.ndarray]:
        if len(rows) == len(images):
            return computed(images)
        return computed(collected((len(rows), *images.shape[1:]), images.dtype, in_blocks(images, rows)))

    key, names = _cache_key(config, model, net, params), list(map(digest, digests_of(images).tolist()))
    return remembered(key, names, net.outputs, dtype_of(params), missing).reshape(shape)


def scores_of(config: Config, model: Model, images: np.ndarray) -> np.ndarray:
    """`Model.scores`, but an exact head takes the cache's features, which bfloat16 may have rounded."""
    if not (config.transfer.exact_head and model.pretrained):
        return np.concatenate(list(model.score_blocks(images)))
    kernel, bias = model.params[place := head_place(model.net)]
    return features_of(config, model, place, images).reshape(len(images), -1) @ kernel + bias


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


def _head_features(config: Config, inputs: Inputs, model: Model, depth: int, rows: np.ndarray) -> np.ndarray:
    """From the outputs of the first `depth` layers, which run only once."""
    place = head_place(model.net)
    if depth in (0, place) or len(rows) < len(inputs.train):
        return training_features(config, inputs, model, place, rows)
    rest = Model(back(model.net, depth), model.params[depth:], model.labels)
    return features_of(config, rest, place - depth, training_features(config, inputs, model, depth, rows))


@dataclasses.dataclass(frozen=True, eq=False)
class NewHead:
    """The training data, or a sample of it, as the last layer sees it."""

    task: Task
    loss: str
    rows: np.ndarray  # The places in the training data.
    features: np.ndarray
    targets: np.ndarray
    groups: np.ndarray
    C: float | None = None  # By default, leaving instances out chooses it.
    start: Weights | None = None  # What the regulariser pulls toward, if not zero.
    smoothing: float = 0.0

    @staticmethod
    def of(config: Config, inputs: Inputs, model: Model, depth: int = 0) -> "NewHead":
        """All instances serve an exact head, and one that pretrained layers after `depth` have to outdo."""
        place, is_exact = head_place(model.net), config.transfer.exact_head
        takes_all = is_exact or (config.transfer.is_anchored and 0 < depth < place)
        rows = np.arange(len(inputs.train)) if takes_all else inputs.task.head_sample(inputs.targets)
        features = _head_features(config, inputs, model, depth, rows)
        head = NewHead(
            inputs.task, config.learning.loss, rows, features, inputs.targets[rows], inputs.groups[rows]
        )
        if not is_exact:
            return head
        start = model.params[place] if config.transfer.is_anchored else None
        return dataclasses.replace(
            head, C=config.learning.C, start=start, smoothing=config.learning.smoothing
        )

    @functools.cached_property
    def solution(self) -> heads.Solution:
        values = self.task.wanted_outputs(self.targets)
        if self.smoothing and values.dtype == bool:
            values = (1 - self.smoothing) * values + self.smoothing / values.shape[1]
        found = heads.solved(
            self.features, values, self.task.weights(self.targets), self.groups, self.C, self.start
        )
        if self.loss == "mse":
            return found
        factor, shift = self.task.sharpening(found.left_out, self.targets)
        weights = Weights(factor * found.weights.kernel, factor * found.weights.bias + shift)
        return heads.Solution(weights, found.C, factor * found.left_out + shift)

    def among(self, mask: np.ndarray) -> "NewHead":
        """With only those training instances that `mask` allows."""
        used = np.flatnonzero(mask[self.rows])
        columns = {
            name: gathered(getattr(self, name), used) for name in ("rows", "features", "targets", "groups")
        }
        return dataclasses.replace(self, **columns)

    def fitted(self, params: PyTree, place: int) -> PyTree:
        """`params` with this head at `place`."""
        head = Weights(*(array.astype(dtype_of(params)) for array in self.solution.weights))
        return (*params[:place], head, *params[place + 1 :])
