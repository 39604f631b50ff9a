"""From what the user gave to the `Config` of a whole run. Each choice is said, with its reason."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from simplenn_jax.base.errors import InputError, notice
from simplenn_jax.config.command import spelt
from simplenn_jax.config.config import Config, Flags, configured
from simplenn_jax.data.resizing import Size, SizeRule, small_size
from simplenn_jax.recipes.finetuning import finetuning_rules, size_before_enlarging, size_within
from simplenn_jax.recipes.rules import Choice, budget_gflop, choices, most_steps, training_rules
from simplenn_jax.recipes.speed import Speed
from simplenn_jax.tasks.classification import Classification
from simplenn_jax.trained.inputs import Inputs
from simplenn_jax.trained.model import Model
from simplenn_jax.trained.start import starting_network

_NO_LIMIT = 10**6
# So many images calibrate a model, in a set that hardly misses them.
_HELD_OUT, _LARGE_SET = 500, 10_000


def _said(choice: Choice) -> dict[str, Any]:
    notice(f"{' '.join(spelt(choice.flag, choice.value)):24} {choice.reason}")
    return {choice.flag: choice.value}


def sizing(given: Flags, speed: Speed) -> Callable[[Model | None], SizeRule]:
    """For a pretrained model, or for a network that starts from nothing."""
    return lambda init: (
        functools.partial(size_within, init.net, budget_gflop(given, speed)) if init else small_size
    )


def holding_out(given: Flags) -> Callable[[int], float | None]:
    """A twin would take a quarter of the time, so a large set gives up a few images instead."""

    def share(instances: int) -> float | None:
        if instances < _LARGE_SET or not given.get("calibrate", True) or "pretrained" in given:
            return None
        choice = Choice(
            "val", float(f"{_HELD_OUT / instances:.2g}"), "these images calibrate the probabilities"
        )
        return _said(choice)["val"]

    return share


def true_size(given: Flags, inputs: Inputs, speed: Speed) -> Size | None:
    """A smaller size for enlarged images, if deeper layers are to be trained at a size that is ours.

    A head gains from enlarged images, and passes over them once. Deeper layers gain more from further steps.
    """
    if (
        not (inputs.init and "pretrained" in given)
        or "resize" in given
        or given.get("freeze", "all") == "all"
    ):
        return None
    own = size_before_enlarging(inputs.init.net, inputs.train)
    size = own and sizing(given, speed)(inputs.init)([own] * len(inputs.train))
    return None if size == inputs.train.dim[:2] else size


def _advice(config: Config, inputs: Inputs) -> Iterator[str]:
    counts, (rows, columns, channels) = np.unique(inputs.targets, return_counts=True)[1], inputs.train.dim
    are_photos = channels == 3 and min(rows, columns) >= 32
    if are_photos and inputs.init is None and len(inputs.train) < 500 * len(counts):
        yield "on so few photos, a pretrained network is usually better: --pretrained timm/resnet18.a1_in1k"
    if counts.max() > 3 * counts.min() and not config.learning.balance:
        yield f"classes have {counts.min()} to {counts.max()} images; if rare ones matter as much: --balance"


def _with_open_horizon(config: Config, instances: int) -> Config:
    """With the longest horizon that could help, which the run shortens once it has timed its first steps."""
    batch = config.solver.sample_size(instances)
    most = max(1, min(most_steps(instances, batch), config.limit * math.ceil(instances / batch), 2**24))
    return dataclasses.replace(config.with_flags(horizon=most), times_horizon=True)


def chosen(given: Flags, sized: Config, inputs: Inputs, speed: Speed) -> Config:
    """`sized` is what `load` made of the `given` flags."""
    if not isinstance(inputs.task, Classification):
        raise InputError(f"auto has no rules for the task {inputs.task.name}; use train")
    flags = {**given, "val": sized.sources.val, "resize": sized.images.resize, "crop": sized.images.crop}
    if sized.images.resize and "resize" not in given:
        _said(Choice("resize", sized.images.resize, "it suits the images, the network and the time"))
    if sized.transfer.pretrained:
        rules = functools.partial(finetuning_rules, sized, inputs)
    else:
        net = starting_network(sized, inputs) if sized.sources.net is not None or inputs.init else None
        rules = functools.partial(training_rules, inputs.train, len(inputs.task.labels), net)
    for choice in choices(given, speed, rules):
        flags |= _said(choice)
    for advice in _advice(sized, inputs):
        notice(advice)
    config = dataclasses.replace(configured(flags), counts_waiting=True)
    if config.given_limit is None:
        config = config.with_flags(steps=_NO_LIMIT)
    has_open_horizon = config.settings().get("horizon", 0) is None
    return _with_open_horizon(config, len(inputs.train)) if has_open_horizon else config
