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
from simplenn_jax.data.kinds import CLASSIFICATION, KINDS
from simplenn_jax.data.resizing import Size, SizeRule, small_size
from simplenn_jax.recipes.finetuning import finetuning_rules, size_before_enlarging, size_within
from simplenn_jax.recipes.rules import Choice, budget_gflop, choices, most_steps, training_rules
from simplenn_jax.recipes.speed import Speed
from simplenn_jax.trained.inputs import Inputs
from simplenn_jax.trained.model import Model
from simplenn_jax.trained.pretrained import SUGGESTED
from simplenn_jax.trained.start import starting_network

_NO_LIMIT = 10**6
# From this many images on, a tenth is held out, up to so many.
_LARGE_SET, _HELD_OUT = 2000, 500


def _said(choice: Choice) -> dict[str, Any]:
    notice(f"{' '.join(spelt(choice.flag, choice.value)):24} {choice.reason}")
    return {choice.flag: choice.value}


def sizing(given: Flags, speed: Speed) -> Callable[[Model | None], SizeRule]:
    """For a pretrained model, or for a network that starts from nothing."""
    return lambda init: (
        functools.partial(size_within, init.net, budget_gflop(given, speed)) if init else small_size
    )


def _comes_pretrained(init: Model | None) -> bool:
    return init is not None and init.pretrained is not None


def holding_out(given: Flags) -> Callable[[int, Model | None], float | None]:
    """A twin would take nearly half of the time, so a large set gives up a few images instead."""

    def share(instances: int, init: Model | None) -> float | None:
        is_wanted = given.get("calibrate", True) or given.get("estimate", True)
        if instances < _LARGE_SET or not is_wanted or _comes_pretrained(init):
            return None
        share = float(f"{min(_HELD_OUT / instances, 0.1):.2g}")
        return _said(Choice("val", share, "these images give the estimate, and calibrate"))["val"]

    return share


def true_size(given: Flags, inputs: Inputs, speed: Speed) -> Size | None:
    """A smaller size than the first choice for a pretrained network, which saw only the training part.

    Enlarged images count at their true size if deeper layers are to be trained. A head gains from enlarged
    images, and passes over them once, but deeper layers gain more from further steps.
    """
    if not (inputs.init and "pretrained" in given) or "resize" in given:
        return None
    first, count = (
        inputs.train.dim[:2],
        sum(len(part or ()) for part in (inputs.train, inputs.val, inputs.test)),
    )
    trains_layers = given.get("freeze", "all") != "all"
    own = (trains_layers and size_before_enlarging(inputs.init.net, inputs.train)) or first
    size = sizing(given, speed)(inputs.init)([own] * count)
    size = size and min(size, own)
    return None if size == first else size


def _advice(config: Config, inputs: Inputs) -> Iterator[str]:
    rows, columns, channels = inputs.train.dim
    are_photos = channels == 3 and min(rows, columns) >= 32
    if are_photos and inputs.init is None and len(inputs.train) < 500 * max(len(inputs.task.labels), 2):
        yield f"on so few photos, a pretrained network is usually better: --pretrained {SUGGESTED}"
    if inputs.init and config.transfer.pretrained and 2 * rows <= inputs.init.net.input_shape[0]:
        own = "x".join(map(str, inputs.init.net.input_shape[:2]))
        yield f"the network was made for images of {own}; a size nearer to that is slower, but often better"
    counts = np.unique(inputs.targets, return_counts=True)[1]
    if inputs.task.name == CLASSIFICATION and counts.max() > 3 * counts.min() and not config.learning.balance:
        yield f"classes have {counts.min()} to {counts.max()} images; if rare ones matter as much: --balance"


def _with_open_horizon(config: Config, instances: int) -> Config:
    """With the longest horizon that could help, which the run shortens once it has timed its first steps."""
    batch = config.solver.sample_size(instances)
    most = max(1, min(most_steps(instances, batch), config.limit * math.ceil(instances / batch), 2**24))
    return dataclasses.replace(config.with_flags(horizon=most), times_horizon=True)


def chosen(given: Flags, sized: Config, inputs: Inputs, speed: Speed) -> Config:
    """`sized` is what `load` made of the `given` flags."""
    if inputs.task.name not in KINDS:
        raise InputError(f"auto has no rules for the task {inputs.task.name}; use train")
    flags = {**given, "val": sized.sources.val, "resize": sized.images.resize, "crop": sized.images.crop}
    flags["task"] = inputs.task.name
    if sized.images.resize and "resize" not in given:
        _said(Choice("resize", sized.images.resize, "it suits the images, the network and the time"))
    if _comes_pretrained(inputs.init):
        rules = functools.partial(finetuning_rules, sized, inputs)
    else:
        net = starting_network(sized, inputs) if sized.sources.net is not None or inputs.init else None
        rules = functools.partial(training_rules, inputs.train, inputs.task, net)
    for choice in choices(given, speed, rules):
        flags |= _said(choice)
    for advice in _advice(sized, inputs):
        notice(advice)
    config = dataclasses.replace(configured(flags), counts_waiting=True)
    if config.transfer.exact_head:
        return config
    if config.given_limit is None:
        config = config.with_flags(steps=_NO_LIMIT)
    has_open_horizon = config.settings().get("horizon", 0) is None
    return _with_open_horizon(config, len(inputs.train)) if has_open_horizon else config
