"""`auto`'s rules for a pretrained network: the size of the images, and how much of the network to train."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from simplenn_jax.base.errors import notice
from simplenn_jax.config.config import Config
from simplenn_jax.data.dataset import Dataset, required_labels
from simplenn_jax.data.resizing import Size, detail_side
from simplenn_jax.models.network import freezing
from simplenn_jax.models.network.layers.residual import Residual
from simplenn_jax.models.network.network import Network
from simplenn_jax.recipes.rules import SMOOTHING, Choice, images_within, shift_rules
from simplenn_jax.recipes.symmetry import mirroring_suits
from simplenn_jax.trained.features import NewHead
from simplenn_jax.trained.inputs import Inputs
from simplenn_jax.trained.start import starting_model, starting_network

# docs/photos.md gives the reason for each of these.
_STRIDE, _LEAST_SIDE, _MOST_ENLARGEMENT = 32, 64, 3
_GOOD_ENOUGH, _FEW_IMAGES, _LEAST_STEPS, _BATCH = 0.9, 500, 30, 32
_NEWTON_PRODUCTS, _SHIFT_EPOCHS = 2e8, 2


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


def size_before_enlarging(net: Network, data: Dataset) -> Size | None:
    sides = range(_LEAST_SIDE + _STRIDE, min(net.input_shape[0], *data.dim[:2]), _STRIDE)
    side = detail_side(data.images, [side // _MOST_ENLARGEMENT for side in sides])
    return (side, side) if side else None


def _head_accuracy(config: Config, inputs: Inputs) -> float:
    """Of the new head alone, on training images that it was not fitted to."""
    head = NewHead.of(config.with_flags(loss="cross-entropy"), inputs, starting_model(config, inputs))
    return float(np.mean(head.held_out_scores().argmax(1) == head.targets))


def _depth(config: Config, inputs: Inputs, gflop: float) -> Choice:
    """The head is fitted first. Its accuracy tells whether more could help, and the budget how much more."""
    net = starting_network(config, inputs)
    sample = len(inputs.task.head_sample(inputs.targets))
    once = 1 / (3 * images_within(net, gflop))  # The share of the budget that one image's features take.
    starts = [0, *(i for i, layer in enumerate(net.layers) if isinstance(layer, Residual) and layer.shortcut)]

    def steps(start: int) -> float:
        trained = images_within(freezing.back(net, start), gflop)
        return (1 - sample * once - len(inputs.train) * (once - 1 / (3 * trained))) * trained / _BATCH

    if (start := next((start for start in starts if steps(start) >= _LEAST_STEPS), None)) is None:
        return Choice("freeze", "all", "the time allows no more than the head")
    accuracy = _head_accuracy(config, inputs)
    reason = f"the head alone gets {accuracy:.0%} of held-out training images right"
    if accuracy >= _GOOD_ENOUGH:
        return Choice("freeze", "all", reason)
    return Choice(
        "freeze", freezing.weighted_layers(net.layers[:start]), f"{reason}, and there is time for more"
    )


def finetuning_rules(
    config: Config, inputs: Inputs, values: Mapping[str, Any], gflop: float
) -> Iterator[Choice]:
    config = config.with_flags(bfloat16=values["bfloat16"])
    yield Choice("C", 1.0, "a light pull toward the pretrained weights")
    asked = "freeze" in values  # Otherwise deeper layers are trained only where the head has fallen short.
    if not asked:
        yield _depth(config, inputs, gflop)
    freeze = config.with_flags(freeze=values["freeze"]).transfer.freeze
    net = starting_network(config, inputs)
    products = len(inputs.train) * net.outputs * net.shapes[freezing.head_place(net)][0]
    augments = any(values.get(flag) for flag in ("flip", "shift", "mirror"))
    if freeze == "all" and not augments and products <= _NEWTON_PRODUCTS:
        yield Choice("solver", "newton", "the head is a small convex problem, which it solves exactly")
    else:
        yield Choice("solver", "fast-newton", "it needs no tuning")
    if values["solver"] == "newton":
        yield Choice("GNsize", min(len(inputs.train), 4096), "all the curvature is cheap here")
        yield Choice("lambda", 0.01, "a convex problem needs little damping")
        yield Choice("product", "linearised", "a stored Jacobian gains nothing on one layer")
        yield Choice("iter_max", 15, "the head has settled by then")
    elif values["solver"] == "fast-newton" and freeze != "all":
        yield Choice("first_batch", _BATCH, "a large network takes few steps in the time")
        yield Choice("f_sample", 2 * _BATCH, "the exact f would take a third of each epoch")
        suited = asked and _head_accuracy(config, inputs) >= _GOOD_ENOUGH
        if suited and len(inputs.train) < _FEW_IMAGES:
            yield Choice("epoch_max", 1, "the head alone does well, and more would memorise so few images")
        if not suited:
            yield SMOOTHING
        if not suited and freeze == 0:  # A shift would make frozen layers run in every epoch.
            epochs = images_within(net, gflop) / len(inputs.train)
            yield from shift_rules(values, net.input_shape, epochs >= _SHIFT_EPOCHS)
    if freeze == 0 and "flip" not in values:
        yield Choice("flip", *mirroring_suits(inputs.train.images, required_labels(inputs.train)))
