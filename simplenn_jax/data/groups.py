"""Instances that belong together, such as the images of one patient, and must stay on one side of a split."""

from collections.abc import Callable
from typing import Any

import numpy as np

from simplenn_jax.base.errors import InputError

# From labels, a share and a seed, the mask of the instances that are held out.
Rule = Callable[[np.ndarray, float, int], np.ndarray]


def checked_groups(groups: Any, count: int) -> np.ndarray:
    """As text. An empty one stands for an instance that is alone."""
    values = np.asarray(groups, object).reshape(-1).tolist()
    if len(values) != count:
        raise InputError(f"there are {count} images but {len(values)} groups; give the group of each image")
    return np.array(["" if value is None or value != value else str(value).strip() for value in values], str)


def group_numbers(groups: np.ndarray | None, count: int, digests: np.ndarray | None = None) -> np.ndarray:
    """For each instance, the place of its group's first one. Equal `digests` join their groups."""
    numbers = np.arange(count)
    keys = [] if digests is None else [np.unique(digests, return_inverse=True)[1]]
    if groups is not None:
        keys.append(np.where(groups == "", count + numbers, np.unique(groups, return_inverse=True)[1]))
    while True:
        before = numbers
        for key in keys:
            least = np.full(2 * count, count)
            np.minimum.at(least, key, numbers)
            numbers = least[key]
        numbers = numbers[numbers]
        if np.array_equal(before, numbers):
            return numbers


def by_groups(rule: Rule, labels: np.ndarray, numbers: np.ndarray, share: float, seed: int) -> np.ndarray:
    """The mask of a `share` of the groups. `rule` sees each group as its first instance."""
    _, firsts, members = np.unique(numbers, return_index=True, return_inverse=True)
    return rule(labels[firsts], share, seed)[members]


def some_groups(numbers: np.ndarray, most: int) -> np.ndarray:
    """The places of about `most` instances in whole groups, in order, and always the same ones."""
    _, members, sizes = np.unique(numbers, return_inverse=True, return_counts=True)
    # RandomState, because NumPy promises that its stream never changes.
    order = np.random.RandomState(0).permutation(len(sizes))
    return np.flatnonzero(np.isin(members, order[np.cumsum(sizes[order]) - sizes[order] < most]))


def in_groups_of(known: np.ndarray | None, groups: np.ndarray | None, count: int) -> np.ndarray:
    """The mask of the `count` instances whose `groups` are among the `known` ones."""
    return np.zeros(count, bool) if known is None or groups is None else np.isin(groups, known[known != ""])
