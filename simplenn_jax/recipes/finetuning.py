"""`auto`'s rules for a pretrained network: the size of the images, and how much of the network to train."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from simplenn_jax.config.config import Config
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.data.kinds import CLASSIFICATION
from simplenn_jax.data.resizing import Size, detail_side
from simplenn_jax.models.network import freezing
from simplenn_jax.models.network.layer import Layer
from simplenn_jax.models.network.layers.residual import Residual
from simplenn_jax.models.network.layers.transformer import Attention, Patches
from simplenn_jax.models.network.network import Network
from simplenn_jax.recipes.rules import (
    SMOOTHING,
    Choice,
    calibration_rules,
    flip_rule,
    images_within,
    loss_rules,
    shift_rules,
)
from simplenn_jax.trained.features import NewHead
from simplenn_jax.trained.inputs import Inputs
from simplenn_jax.trained.start import starting_model, starting_network

# docs/photos.md gives the reason for each of these.
_STRIDE, _MOST_ENLARGEMENT = 32, 3
_GOOD_ENOUGH, _FEW_IMAGES, _LEAST_STEPS, _BATCH = 0.9, 500, 30, 32
_NEWTON_PRODUCTS, _SHIFT_EPOCHS, _LEAST_BLOCK_STEPS = 2e8, 2, 90
_VAL_SHARE, _LEAST_VAL, _MOST_VAL, _MOST_BLOCKS = 0.15, 20, 500, 4
# The machine's speed is that of Winograd's method, which a transformer cannot use.
_PLAIN_PRODUCTS = 0.6
# Whoever gives one of these asks for a solver's steps, or for images that change between epochs.
_FOR_STEPS = ("solver", "steps", "iter_max", "epoch_max", "step_max", "patience", "flip", "shift", "mirror")


def _patch(net: Network) -> int | None:
    return next((layer.stride for layer in net.layers if isinstance(layer, Patches)), None)


def _sides(net: Network) -> range:
    """Those to choose from, below the network's own. They are few, so that more photos rarely change it."""
    patch = _patch(net)
    step = 2 * patch if patch else _STRIDE
    return range(2 * step, net.input_shape[0], step)


def _passes(net: Network, gflop: float) -> float:
    """How many images' features the budget pays for."""
    return 3 * images_within(net, gflop) * (_PLAIN_PRODUCTS if _patch(net) else 1)


def size_within(net: Network, gflop: float, sizes: Sequence[Size]) -> Size:
    """The network's own size, unless one pass outlasts the budget, or a ResNet's images are much smaller."""
    rows, columns, channels = net.input_shape
    detailed = _MOST_ENLARGEMENT * statistics.median_low(map(min, sizes)) + _STRIDE - 1
    choices = [*((side, side * columns // rows) for side in _sides(net)), (rows, columns)]

    def suits(size: Size) -> bool:
        once = _passes(Network((*size, channels), net.layers), gflop)
        return once >= len(sizes) and (size[0] <= detailed or _patch(net) is not None)

    return next(filter(suits, reversed(choices)), choices[0])


def size_before_enlarging(net: Network, data: Dataset) -> Size | None:
    sides = [side for side in _sides(net)[1:] if side < min(data.dim[:2])]
    side = detail_side(data.images, [side // _MOST_ENLARGEMENT for side in sides])
    return next(((own, own) for own in sides if own // _MOST_ENLARGEMENT == side), None)


def _head_merit(config: Config, inputs: Inputs) -> float:
    """The task's first metric for a new head alone, on training images that are left out."""
    config = config.with_flags(loss="mse", exact_head=False)
    head, task = NewHead.of(config, inputs, starting_model(config, inputs)), inputs.task
    return task.figures(task.decisions(head.solution.left_out), head.targets)[task.metrics[0].name] or 0.0


def _stage_starts(net: Network) -> list[int]:
    """The places from which training may start: each stage of a ResNet, and each block of a transformer."""

    def opens(layer: Layer) -> bool:
        return isinstance(layer, Residual) and (
            bool(layer.shortcut) or any(isinstance(inner, Attention) for inner in layer.layers)
        )

    starts = [place for place, layer in enumerate(net.layers) if opens(layer)]
    return starts[-_MOST_BLOCKS:] if _patch(net) else [0, *starts]


def _can_hold_out(count: int) -> bool:
    return count * _VAL_SHARE >= _LEAST_VAL


def _depth(config: Config, inputs: Inputs, gflop: float) -> Choice:
    """The head is fitted first. Its figure tells whether more could help, and the budget how much more."""
    if inputs.val is None and not _can_hold_out(len(inputs.train)):
        return Choice("freeze", "all", "so few images cannot tell whether deeper layers gain")
    net, metric = starting_network(config, inputs), inputs.task.metrics[0]
    passed = len(inputs.task.head_sample(inputs.targets)) + len(inputs.test or ())
    once = 1 / _passes(net, gflop)  # The share of the budget that one image's features take.

    def steps(start: int) -> float:
        trained = images_within(freezing.back(net, start), gflop) * (_PLAIN_PRODUCTS if _patch(net) else 1)
        before = once * (passed + (len(inputs.train) + len(inputs.val or ())) * bool(start))
        return (1 - before) * trained / _BATCH

    least = _LEAST_BLOCK_STEPS if _patch(net) else _LEAST_STEPS
    if (start := next((start for start in _stage_starts(net) if steps(start) >= least), None)) is None:
        return Choice("freeze", "all", "the time allows no more than the head")
    merit = _head_merit(config, inputs)
    reason = f"on images that are left out, the head alone has the {metric.title} {metric.text(merit)}"
    if merit >= _GOOD_ENOUGH:
        return Choice("freeze", "all", reason)
    return Choice(
        "freeze", freezing.weighted_layers(net.layers[:start]), f"{reason}, and there is time for more"
    )


def _head_rules(config: Config, inputs: Inputs, values: Mapping[str, Any]) -> Iterator[Choice]:
    """For a head that a solver is to train."""
    net = starting_network(config, inputs)
    products = len(inputs.train) * net.outputs * net.shapes[freezing.head_place(net)][0]
    augments = any(values.get(flag) for flag in ("flip", "shift", "mirror"))
    if not augments and products <= _NEWTON_PRODUCTS:
        yield Choice("solver", "newton", "the head is a small convex problem")
    else:
        yield Choice("solver", "fast-newton", "it needs no tuning")
    if values["solver"] == "newton":
        yield Choice("GNsize", min(len(inputs.train), 4096), "all the curvature is cheap here")
        yield Choice("lambda", 0.01, "a convex problem needs little damping")
        yield Choice("product", "linearised", "a stored Jacobian gains nothing on one layer")
        yield Choice("iter_max", 15, "the head has settled by then")


def _layer_rules(
    config: Config, inputs: Inputs, values: Mapping[str, Any], gflop: float, suited: bool
) -> Iterator[Choice]:
    """For pretrained layers that are trained. They are `suited` if the head alone does well."""
    net, task, count = starting_network(config, inputs), inputs.task, len(inputs.train)
    yield Choice("solver", "fast-newton", "it needs no tuning")
    if inputs.val is None and _can_hold_out(count):
        share = float(f"{min(_VAL_SHARE, _MOST_VAL / count):.2g}")
        yield Choice("val", share, "these images tell whether the layers gain, and give the estimate")
    if inputs.val is not None or isinstance(values.get("val"), float):
        yield Choice("keep", "gain", "the trained layers must do better than the head alone")
    if values["solver"] == "fast-newton":
        yield Choice("first_batch", _BATCH, "a large network takes few steps in the time")
        yield Choice("f_sample", 2 * _BATCH, "the exact f would take a third of each epoch")
        if suited and count < _FEW_IMAGES:
            yield Choice("epoch_max", 1, "the head alone does well, and more would memorise so few images")
        if not suited and task.name == CLASSIFICATION:
            yield SMOOTHING
        if not suited and config.transfer.freeze == 0:  # A shift would make frozen layers run in every epoch.
            epochs = images_within(net, gflop) / count
            yield from shift_rules(task, inputs.train, values, epochs >= _SHIFT_EPOCHS)
    if config.transfer.freeze == 0 and "flip" not in values:
        yield flip_rule(task, inputs.train)


def finetuning_rules(
    config: Config, inputs: Inputs, values: Mapping[str, Any], gflop: float
) -> Iterator[Choice]:
    config = config.with_flags(bfloat16=values["bfloat16"])
    if config.transfer.pretrained is None:
        yield Choice("anchor", True, "the initial model comes from a pretrained network")
    yield from calibration_rules(inputs.task)
    asked = "freeze" in values  # Otherwise deeper layers are trained only where the head has fallen short.
    if values.get("exact_head"):
        yield Choice("freeze", "all", "an exact head is all that is trained")
    elif not asked:
        yield _depth(config, inputs, gflop)
    config = config.with_flags(freeze=values["freeze"])
    wants_steps = any(values.get(flag) for flag in _FOR_STEPS) or values.get("loss", "mse") != "mse"
    if config.transfer.freeze == "all" and not wants_steps:
        yield Choice("exact_head", True, "one Newton step solves it, and leaving images out chooses C")
    if values.get("exact_head"):
        return
    yield from loss_rules(inputs.task)
    yield Choice("C", 1.0, "a light pull toward the pretrained weights")
    if config.transfer.freeze == "all":
        yield from _head_rules(config, inputs, values)
    else:
        suited = asked and _head_merit(config, inputs) >= _GOOD_ENOUGH
        yield from _layer_rules(config, inputs, values, gflop, suited)
