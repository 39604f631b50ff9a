"""Wrong labels, found by leave-one-out predictions from a network's features.

For a linear head under the squared loss, with curvature A, leaving instance i out moves its output from z to
y - (y - z) / (1 - h), where h = a' A^-1 a for its features a. A is damped so much that the head cannot use
the faint directions in which a network has memorised single images.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from simplenn_jax.base.mapped import blocks, collected
from simplenn_jax.base.trees import PyTree
from simplenn_jax.models.network import freezing
from simplenn_jax.models.network.layers.pooling import MaxPool
from simplenn_jax.models.network.network import Network

# docs/curvature.md gives the reason for each of these.
_LAYERS, _WIDTH, _DAMPING = 2, 1024, 1.0

# From a network and its weights, the outputs for all images, a block at a time.
Outputs = Callable[[Network, PyTree], Iterator[np.ndarray]]


class Suspicion(NamedTuple):
    scores: np.ndarray  # By how much the likeliest other class leads the given one, without the instance.
    likelier: np.ndarray  # That class's index.


def _features(net: Network, params: PyTree, place: int, count: int, outputs: Outputs) -> np.ndarray:
    """The inputs of the layer at `place`, pooled or thinned to about `_WIDTH` numbers."""
    front, weights = freezing.front(net, params, place)
    if len(shape := net.shapes[place]) == 3:
        sizes = range(1, min(*shape[:2], 32) + 1)
        size = next((k for k in sizes if (shape[0] // k) * (shape[1] // k) * shape[2] <= _WIDTH), sizes[-1])
        front = dataclasses.replace(front, layers=(*front.layers[:-1], MaxPool(size), front.layers[-1]))
        weights = (*weights[:-1], (), weights[-1])
    step = math.ceil(front.outputs / (2 * _WIDTH))
    parts = (part[:, ::step] for part in outputs(front, weights))
    return collected((count, len(range(0, front.outputs, step))), np.float32, parts)


def left_out(features: np.ndarray, indices: np.ndarray, C: float) -> Iterator[np.ndarray]:
    """The outputs of a ridge regression on all other instances, a block at a time. Its bias is free."""
    n, units = len(features), np.eye(indices.max() + 1)
    mean, shares = (
        sum(features[part].sum(0, float) for part in blocks(features)) / n,
        np.bincount(indices) / n,
    )
    curvature, pull = np.zeros((features.shape[1],) * 2), np.zeros((features.shape[1], len(units)))
    for part in blocks(features):
        rows = features[part] - mean
        curvature += rows.T @ rows
        pull += rows.T @ units[indices[part]]
    damping = _DAMPING * np.trace(curvature) / len(curvature) + 1 / (2 * C)
    inverse = np.linalg.inv(curvature + (damping or 1) * np.eye(len(curvature)))
    head = inverse @ pull
    for part in blocks(features):
        rows, targets = features[part] - mean, units[indices[part]]
        leverage = 1 / n + np.sum(rows @ inverse * rows, 1, keepdims=True)
        yield targets - (targets - shares - rows @ head) / (1 - leverage)


def suspicion(net: Network, params: PyTree, indices: np.ndarray, C: float, outputs: Outputs) -> Suspicion:
    places = [i for i, layer in enumerate(net.layers) if freezing.weighted_layers([layer])]
    places, n, z = (places[1:] or places)[-_LAYERS:], len(indices), []
    for place in places:
        z.append(
            collected(
                (n, indices.max() + 1),
                np.float32,
                left_out(_features(net, params, place, n, outputs), indices, C),
            )
        )
    scores, likelier = np.empty(n), np.empty(n, int)
    for part in blocks(z[0]):
        mean, own = np.mean([each[part] for each in z], 0), indices[part, None]
        given = np.take_along_axis(mean, own, 1)[:, 0]
        np.put_along_axis(mean, own, -np.inf, 1)
        scores[part], likelier[part] = mean.max(1) - given, mean.argmax(1)
    return Suspicion(scores, likelier)
