"""Whether mirrored images would be good training data, judged by nearest neighbours."""

import math

import numpy as np

from simplenn_jax.base.mapped import gathered
from simplenn_jax.data.dataset import some_rows

_SAMPLE, _SIDE = 1500, 16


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


def mirroring_suits(images: np.ndarray, labels: np.ndarray) -> tuple[bool, str]:
    """The answer and its reason. It is yes if mirror images are as near to their class as the originals."""
    rows = some_rows(len(images), _SAMPLE)
    x = np.concatenate(
        [_features(gathered(images, part)) for part in np.array_split(rows, -(-len(rows) // 64))]
    )
    labels, n, right, nearness = labels[rows], len(rows), [], []
    for queries in (x, x[:, :, ::-1]):
        similarity = queries.reshape(n, -1) @ x.reshape(n, -1).T
        np.fill_diagonal(similarity, -np.inf)
        right.append(labels[similarity.argmax(1)] == labels)
        nearness.append(similarity.max(1))
    lost, gained = int((right[0] & ~right[1]).sum()), int((right[1] & ~right[0]).sum())
    if lost - gained > max(2.5 * math.sqrt(lost + gained), 0.05 * right[0].sum()):
        shares = f"{right[0].mean():.0%} to {right[1].mean():.0%}"
        return False, f"mirroring lowers the nearest neighbour's accuracy from {shares}"
    farther = float(np.sign(nearness[0] - nearness[1]).mean())
    if farther > max(0.15, 3 / math.sqrt(n)):
        return False, f"{(1 + farther) / 2:.0%} of the images are less like the others once mirrored"
    chance = float((np.unique(labels, return_counts=True)[1] ** 2).sum()) / n**2
    if images.shape[3] < 3 and right[0].mean() < chance + 2 * math.sqrt(chance / n):
        return False, "nothing shows that these grey images keep their class when mirrored"
    return True, "mirror images are as near to their class as the originals"
