"""`auto`'s rules for a pretrained network: the size of the images, and how much of the network to train."""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from simplenn_jax.base.errors import notice
from simplenn_jax.data.dataset import required_labels
from simplenn_jax.data.labels import class_indices
from simplenn_jax.data.resizing import Size
from simplenn_jax.models.network import freezing
from simplenn_jax.models.network.layers.residual import Residual
from simplenn_jax.models.network.network import Network
from simplenn_jax.runs.auto.rules import Choice, images_within
from simplenn_jax.runs.auto.symmetry import mirroring_suits
from simplenn_jax.runs.finetuning.head import head_sample, held_out_scores
from simplenn_jax.runs.job import Job
from simplenn_jax.runs.start import parts_of, starting_model

# docs/photos.md gives the reason for each of these.
_STRIDE, _LEAST_SIDE, _MOST_ENLARGEMENT = 32, 64, 3
_GOOD_ENOUGH, _LEAST_STEPS, _BATCH = 0.9, 30, 32
_NEWTON_PRODUCTS = 2e8


def size_within(net: Network, gflop: float, sizes: Sequence[Size]) -> Size:
    """The network's own size, unless the images are much smaller, or one pass outlasts the budget."""
    rows, columns, _ = net.input_shape
    affordable = rows * math.sqrt(3 * images_within(net, gflop) / len(sizes))
    detailed = _MOST_ENLARGEMENT * statistics.median_low(map(min, sizes)) + _STRIDE - 1
    side = max(int(min(affordable, detailed)) // _STRIDE * _STRIDE, _LEAST_SIDE)
    if side >= rows:
        return rows, columns
    cause = "the time allows no more" if affordable < detailed else "they hold no more detail"
    notice(
        f"the images are brought to {side} pixels and not the network's {rows}, because {cause}; "
        "--resize H W sets a size"
    )
    return side, side * columns // rows


def _depth(job: Job, gflop: float) -> Choice:
    """The head is fitted first. Its accuracy tells whether more could help, and the budget how much more."""
    data = parts_of(job)[0].train
    model = starting_model(job, data)
    net, indices = model.net, class_indices(required_labels(data), model.labels, "training")
    rows, place = head_sample(indices), freezing.head_place(net)
    once = 1 / (3 * images_within(net, gflop))  # The share of the budget that one image's features take.
    starts = [0, *(i for i, layer in enumerate(net.layers) if isinstance(layer, Residual) and layer.shortcut)]

    def steps(start: int) -> float:
        rest = freezing.back(net, start)
        before = len(data) * (once - 1 / (3 * images_within(rest, gflop)))
        return (1 - len(rows) * once - before) * images_within(rest, gflop) / _BATCH

    if not (affordable := [start for start in starts if steps(start) >= _LEAST_STEPS]):
        return Choice("freeze", "all", "the time allows no more than the head")
    features = job.features.of(model, job.settings, place, data.images, rows)
    accuracy = np.mean(
        held_out_scores(features, indices[rows], len(model.labels), "cross-entropy").argmax(1)
        == indices[rows]
    )
    if accuracy >= _GOOD_ENOUGH:
        return Choice(
            "freeze", "all", f"the head alone gets {accuracy:.0%} of held-out training images right"
        )
    reason = f"the head alone gets {accuracy:.0%} right, and time for {steps(affordable[0]):.0f} steps"
    return Choice("freeze", freezing.weighted_layers(net.layers[: affordable[0]]), reason)


def finetuning_rules(job: Job, classes: int, values: Mapping[str, Any], gflop: float) -> Iterator[Choice]:
    assert job.init is not None
    yield Choice("C", 1.0, "a light pull toward the pretrained weights")
    if "freeze" not in values:
        yield _depth(
            dataclasses.replace(job, settings=job.settings.with_flags({"bfloat16": values["bfloat16"]})),
            gflop,
        )
    freeze = job.settings.with_flags({"freeze": values["freeze"]}).freeze
    width = job.init.net.shapes[freezing.head_place(job.init.net)][0]
    augments = any(values.get(flag) for flag in ("flip", "shift", "mirror"))
    if freeze == "all" and not augments and len(job.data) * classes * width <= _NEWTON_PRODUCTS:
        yield Choice("solver", "newton", "the head is a small convex problem, which it solves exactly")
    else:
        yield Choice("solver", "fast-newton", "it needs no tuning")
    if values["solver"] == "newton":
        yield Choice("GNsize", min(len(job.data), 4096), "all the curvature is cheap here")
        yield Choice("lambda", 0.01, "a convex problem needs little damping")
        yield Choice("product", "linearised", "a stored Jacobian gains nothing on one layer")
        yield Choice("iter_max", 15, "the head has settled by then")
    elif values["solver"] == "fast-newton" and freeze != "all":
        yield Choice("first_batch", _BATCH, "a large network takes few steps in the time")
        yield Choice("f_sample", 2 * _BATCH, "the exact f would take a third of each epoch")
    if freeze == 0 and "flip" not in values:
        yield Choice("flip", *mirroring_suits(job.data.images, np.asarray(job.data.labels)))
