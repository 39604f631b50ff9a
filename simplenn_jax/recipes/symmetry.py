"""Whether mirrored or shifted images would be good training data, judged by small probes."""

import math

import numpy as np

from simplenn_jax.base.mapped import gathered
from simplenn_jax.data.dataset import some_rows
from simplenn_jax.recipes.probe import mirrored_scores, swapped_pair
from simplenn_jax.tasks import heads

_SAMPLE, _SIDE = 1500, 16
# Neighbours are often mutual, so their hits vary more than independent ones. With 2.5 standard deviations,
# one sample of CIFAR-100 in twenty was refused.
_DEVIATIONS = 3
# The share of a target's variance that a linear model must explain, and how far a shift may move it.
_LEAST_EXPLAINED, _MOST_MOVED = 0.2, 0.12


def _features(images: np.ndarray) -> np.ndarray:
    """Small copies of unit length. They are cropped about the centre, so that mirroring commutes with it."""
    x, (down, across) = images.astype(np.float32), (max(1, size // _SIDE) for size in images.shape[1:3])
    rows, columns = x.shape[1] // down, x.shape[2] // across
    columns -= (x.shape[2] - columns * across) % 2 and across % 2 and columns > 1
    left = (x.shape[2] - columns * across) // 2
    x = (
        x[:, : rows * down, left : left + columns * across]
        .reshape(len(x), rows, down, columns, across, -1)
        .mean((2, 4))
    )
    x -= x.mean((1, 2, 3), keepdims=True)
    return x / np.maximum(np.sqrt((x**2).sum((1, 2, 3), keepdims=True)), 1e-30)


def _small_copies(images: np.ndarray, rows: np.ndarray, shift: int = 0, axis: int = 1) -> np.ndarray:
    parts = np.array_split(rows, -(-len(rows) // 64))
    return np.concatenate([_features(np.roll(gathered(images, part), shift, axis)) for part in parts])


def shifting_suits(images: np.ndarray, targets: np.ndarray, shift: int) -> bool:
    """Whether a linear model learns these standardised numbers, and a shift typically moves none of them."""
    rows = some_rows(len(images), _SAMPLE)
    head = heads.solved(_small_copies(images, rows), targets[rows], np.ones(len(rows)), rows)
    if (np.mean((head.left_out - targets[rows]) ** 2, 0) > 1 - _LEAST_EXPLAINED).any():
        return False
    for axis in (1, 2):
        ahead, behind = (_small_copies(images, rows, sign * shift, axis) for sign in (1, -1))
        moved = (ahead - behind).reshape(len(rows), -1) @ head.weights.kernel / 2
        if np.abs(np.median(moved, 0)).max() > _MOST_MOVED:
            return False
    return True


def _harm_to_neighbours(images: np.ndarray, labels: np.ndarray) -> str | None:
    """How it shows that mirror images are less near to their class than the originals, if it does."""
    rows = some_rows(len(images), _SAMPLE)
    x = _small_copies(images, rows)
    labels, n, right, nearness = labels[rows], len(rows), [], []
    for queries in (x, x[:, :, ::-1]):
        similarity = queries.reshape(n, -1) @ x.reshape(n, -1).T
        np.fill_diagonal(similarity, -np.inf)
        right.append(labels[similarity.argmax(1)] == labels)
        nearness.append(similarity.max(1))
    lost, gained = int((right[0] & ~right[1]).sum()), int((right[1] & ~right[0]).sum())
    if lost - gained > max(_DEVIATIONS * math.sqrt(lost + gained), 0.05 * right[0].sum()):
        shares = f"{right[0].mean():.0%} to {right[1].mean():.0%}"
        return f"mirroring lowers the nearest neighbour's accuracy from {shares}"
    farther = float(np.sign(nearness[0] - nearness[1]).mean())
    if farther > max(0.15, 3 / math.sqrt(n)):
        return f"{(1 + farther) / 2:.0%} of the images are less like the others once mirrored"
    chance = float((np.unique(labels, return_counts=True)[1] ** 2).sum()) / n**2
    if images.shape[3] < 3 and right[0].mean() < chance + 2 * math.sqrt(chance / n):
        return "nothing shows that these grey images keep their class when mirrored"
    return None


def mirroring_suits(images: np.ndarray, labels: np.ndarray) -> tuple[bool, str]:
    """The answer and its reason."""
    if harm := _harm_to_neighbours(images, labels):
        return False, harm
    classes, targets = np.unique(labels, return_inverse=True)
    if pair := swapped_pair(*mirrored_scores(images, targets.astype(np.int32))):
        return (
            False,
            f"a small network takes mirror images of class {classes[pair[0]]} for {classes[pair[1]]}",
        )
    return True, "mirror images keep their class, for nearest neighbours and for a small network"
