"""The rules by which `auto` chooses. They see the training data, the budget and the machine, and no more."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from simplenn_jax.config.auto_defaults import DEFAULT_SECONDS
from simplenn_jax.config.solvers import as_solver
from simplenn_jax.data.dataset import Dataset, required_labels
from simplenn_jax.data.kinds import CLASSIFICATION
from simplenn_jax.models.network.layer import with_shapes
from simplenn_jax.models.network.network import Network
from simplenn_jax.models.network.swift import SIZES, swift
from simplenn_jax.recipes.speed import Speed
from simplenn_jax.recipes.symmetry import mirroring_suits, shifting_suits
from simplenn_jax.tasks.task import Task

# docs/auto.md gives the reason for each of these.
_EFFICIENCY, _LEAST_GAIN = 0.5, 0.7
_LEAST_IMAGES = dict(zip(SIZES, (0, 15_000, 45_000, 70_000, 130_000, 170_000, 1_200_000), strict=True))
_MOST_EPOCHS, _LEAST_STEPS = 100, 300
_START_SECONDS = 5
_LARGE_BATCH_STEPS = 250
_SHIFT_EPOCHS, _F_SAMPLE = 5, 512


class Choice(NamedTuple):
    flag: str
    value: Any
    reason: str


SMOOTHING = Choice("smoothing", 0.1, "it keeps the model from fitting single labels")

# From the values so far and the budget in GFLOP, further choices.
Rules = Callable[[Mapping[str, Any], float], Iterator[Choice]]


def most_steps(instances: int, batch: int) -> int:
    """Beyond this many steps, more time does not help."""
    return max(_MOST_EPOCHS * math.ceil(instances / batch), _LEAST_STEPS)


def images_within(net: Network, gflop: float) -> float:
    """About how many images a budget of arithmetic trains on. A gradient is three forward passes."""
    forward = sum(layer.flops(shape) for layer, shape in with_shapes(net.layers, net.input_shape))
    return _EFFICIENCY * gflop * 1e9 / (3 * forward)


def size_for(data: Dataset, classes: int, gflop: float) -> Choice:
    """The largest preset that sees enough images, and that the data can make use of."""
    names = list(SIZES)[: 3 + max(0, int(math.log(len(data) / 250, 4)))]
    seen = {name: images_within(swift(name, data.dim, classes), gflop) for name in names}
    enough = [name for name in names if seen[name] >= _LEAST_IMAGES[name]]
    name = enough[-1]
    if name == names[-1] != list(SIZES)[-1]:
        return Choice("net", name, f"a larger one would not help on {len(data)} images")
    return Choice(
        "net", name, f"the largest that can be trained well in the time, on about {seen[name]:,.0f} images"
    )


def precision(given: Mapping[str, Any], speed: Speed) -> Choice:
    gain = (speed.bfloat16 or 0) / speed.float32
    if speed.bfloat16 is None or given.get("float64"):
        return Choice("bfloat16", False, "this run has no hardware that multiplies in it")
    return Choice(
        "bfloat16",
        gain >= _LEAST_GAIN,
        f"the hardware has it, and a small trial runs at {gain:.0%} of float32's speed",
    )


def device_count(given: Mapping[str, Any]) -> int:
    devices = given.get("devices") or jax.device_count()
    return len(devices) if isinstance(devices, tuple) else devices


def budget_gflop(given: Mapping[str, Any], speed: Speed) -> float:
    rounded = given.get("bfloat16", precision(given, speed).value)
    rate = max(speed.float32, (speed.bfloat16 or 0) * rounded)
    seconds = given.get("time_max", DEFAULT_SECONDS)
    return max(seconds - _START_SECONDS, seconds / 2) * device_count(given) * rate


def choices(given: Mapping[str, Any], speed: Speed, further: Rules) -> Iterator[Choice]:
    """For each flag that is not `given`: the rules for every run, and then the `further` ones."""
    values = dict(given)
    common = [
        Choice("time_max", DEFAULT_SECONDS, "the default budget"),
        Choice("estimate", True, "it tells how well the model will do on new images"),
        precision(given, speed),
    ]
    for choice in itertools.chain(common, further(values, budget_gflop(given, speed))):
        if choice.flag not in given:
            values[choice.flag] = choice.value
            yield choice


def calibration_rules(task: Task) -> Iterator[Choice]:
    if task.has_probabilities:
        yield Choice("calibrate", True, "the probabilities then mean what they say")


def loss_rules(task: Task) -> Iterator[Choice]:
    if len(task.losses) > 1:
        yield Choice("loss", task.losses[-1], "it learns fastest, above all with many classes")


def flip_rule(task: Task, data: Dataset) -> Choice:
    if task.name != CLASSIFICATION:
        return Choice("flip", False, "a mirror image may have other labels; if it has not, give --flip")
    return Choice("flip", *mirroring_suits(data.images, required_labels(data)))


def shift_rules(task: Task, data: Dataset, values: Mapping[str, Any], repeated: bool) -> Iterator[Choice]:
    side = min(data.dim[:2])
    shift = max(1, round(side / 16))
    if not repeated or side < 8:
        yield Choice("shift", 0, "too few epochs or pixels to gain from it")
    elif task.survives_shifts or shifting_suits(data.images, task.targets(data, "training"), shift):
        yield Choice("shift", shift, "each image is seen many times")
    else:
        yield Choice("shift", 0, "the targets may move with the image; if they do not, give --shift")
    if values["shift"]:
        yield Choice("reflect", True, "a shift then leaves no edge")


def training_rules(
    data: Dataset, task: Task, net: Network | None, values: Mapping[str, Any], gflop: float
) -> Iterator[Choice]:
    """`net` is the user's network, if there is one. `values` holds what is given or chosen so far."""
    classes = len(task.labels)
    yield Choice("solver", "fast-newton", "it needs no tuning")
    yield from loss_rules(task)
    yield from calibration_rules(task)
    if task.name == CLASSIFICATION:
        yield SMOOTHING
    yield Choice(
        "C",
        max(1.0, round(50_000 / len(data), 1)),
        "a light regulariser, as strong for a small set as for 50,000",
    )
    yield Choice("channel_mean", True, "a mean image would move with each flip and shift")
    yield Choice("f_sample", _F_SAMPLE, "the exact f would take a third of each epoch")

    if net is None:
        yield size_for(data, classes, gflop)
    images = images_within(net or swift(values["net"], data.dim, classes), gflop)
    epochs = images / len(data)

    devices = device_count(values)
    share, group = (32, 16) if jax.default_backend() == "cpu" else (512, 32)
    # Each step has a cost of its own, so a larger batch pays once there are enough steps.
    usual = 256 if min(images, 5 * len(data)) >= 256 * _LARGE_BATCH_STEPS else 128
    batch = min(max(usual, share * devices), max(64, 2 ** int(math.log2(max(len(data) / 8, 1)))))
    if values["solver"] == "fast-newton":
        yield Choice("first_batch", batch, "enough to keep the devices busy, with several steps per epoch")
        batch = values["first_batch"]
    yield Choice("group", min(max(batch // devices, 8), group), "so many images give sound statistics")

    if "flip" not in values:
        yield flip_rule(task, data)
    if values["flip"] and as_solver(values["solver"]).unit == "epoch":
        yield Choice("alternate", True, "two epochs then show both sides of every image")
    yield Choice("mirror", values["flip"], "it helps exactly where flips do")
    yield from shift_rules(task, data, values, epochs >= _SHIFT_EPOCHS)
