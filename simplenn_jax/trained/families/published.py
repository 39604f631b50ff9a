"""What the families share: a checkpoint's tensors, and a network that is made from them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.trees import PyTree, by_path
from simplenn_jax.data.images import Dim
from simplenn_jax.data.preprocessing import Preprocessing
from simplenn_jax.models.network.layer import Layer, Weights, shapes_through
from simplenn_jax.models.network.layers.dense import Dense
from simplenn_jax.models.network.layers.rescale import Rescale
from simplenn_jax.models.network.layers.residual import Residual
from simplenn_jax.models.network.network import Network, param_shapes

Json = Mapping[str, Any]
# Layers, each with its weights.
Stack = list[tuple[Layer, PyTree]]
IMAGENET_MEAN, IMAGENET_DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Published(NamedTuple):
    net: Network
    params: PyTree
    preprocessing: Preprocessing


class Files(NamedTuple):
    """Each is read, and perhaps downloaded, when it is called. So a refusal comes before the weights."""

    tensors: Callable[[], Mapping[str, np.ndarray]]
    preprocessor: Callable[[], Json]  # Empty for a folder without that file.


class Tensors:
    """Each is taken once, and none may be left over."""

    def __init__(self, family: str, tensors: Mapping[str, np.ndarray]) -> None:
        self._family = family
        self._left = dict(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"its weights are not {self._family}'s: {cause}")

    def drop(self, *endings: str) -> None:
        self._left = {name: tensor for name, tensor in self._left.items() if not name.endswith(endings)}

    def take(self, name: str, rank: int = 1) -> np.ndarray:
        if name not in self._left or self._left[name].ndim != rank or not np.isfinite(self._left[name]).all():
            raise self._refusal(f"{name} is missing or unusable")
        return self._left.pop(name).astype(np.float32, copy=False)

    def kernel(self, name: str) -> np.ndarray:
        """Of a convolution, in our order of axes."""
        return np.ascontiguousarray(self.take(f"{name}.weight", 4).transpose(2, 3, 1, 0))

    def dense(self, name: str) -> Weights:
        return Weights(np.ascontiguousarray(self.take(f"{name}.weight", 2).T), self.take(f"{name}.bias"))

    def published(self, shape: Dim, mean: Any, deviation: Any, body: Stack, head: str) -> Published:
        """A checkpoint without the dense layer `head` gets one of zeros."""
        mean, deviation = (np.array(each, float).reshape(-1) for each in (mean, deviation))
        if len(mean) != shape[2]:
            mean, deviation = np.full(shape[2], mean.mean()), np.full(shape[2], deviation.mean())
        stack: Stack = [(Rescale(tuple((1 / deviation).tolist())), ()), *body]
        if f"{head}.weight" in self:
            weights = self.dense(head)
        else:
            (width,) = shapes_through([layer for layer, _ in stack], shape)[-1]
            weights = Weights(np.zeros((width, 2), np.float32), np.zeros(2, np.float32))
        layers, params = zip(*stack, (Dense(len(weights.bias)), weights), strict=True)
        net, found = Network(shape, layers), by_path(params)
        wanted = by_path(param_shapes(net))
        unfit = [path for path in wanted if path not in found or wanted[path].shape != found[path].shape]
        if odd := [*self._left, *unfit]:
            raise self._refusal(f"{odd[0]} does not fit")
        return Published(net, params, Preprocessing(255.0, np.broadcast_to(mean, shape), 255.0))


def residual(body: Stack, shortcut: Stack) -> Stack:
    layers, others = (tuple(layer for layer, _ in branch) for branch in (body, shortcut))
    weights = tuple(tuple(weights for _, weights in branch) for branch in (body, shortcut))
    return [(Residual(layers, shortcut=others), weights)]
