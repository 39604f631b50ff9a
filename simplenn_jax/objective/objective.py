"""The function that is minimised."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import Array

from simplenn_jax.base.backend import multiplying
from simplenn_jax.base.compiling import hyperparameters
from simplenn_jax.base.errors import check_choice, check_int, check_real
from simplenn_jax.base.trees import PyTree, by_path
from simplenn_jax.models.function import as_predictor
from simplenn_jax.models.protocol import Predictor
from simplenn_jax.objective.losses import LOSSES, ByLeaf, Loss, LossFunction, OwnLoss

# simpleNN's study took this C for this many instances.
_STUDY_C, _STUDY_INSTANCES = 0.01, 50_000


@hyperparameters
@dataclasses.dataclass(frozen=True)
class Objective:
    """f(params) = ||params||^2 / (2 C l) + the mean loss over l instances.

    `bsize`, `devices` and `low_memory` are no part of f. They ask for an `Execution`.

    Attributes:
        model: A `Network`, what `wrap` gives, or any `apply(params, x)` from a batch to its outputs.
            Both may be pytrees.
        loss: "mse", "cross-entropy", "logistic" for targets of 1.0 and -1.0, or a convex `loss(z, y)` of one
            instance that gives a scalar.
        C: Larger regularises less; `math.inf` not at all. By default it is `default_C(l)` for class indices
            under a named loss. Float targets and a loss of your own have no regulariser by default.
        bsize: Instances that a device works on at once. It changes speed, memory and rounding only.
        devices: How many devices share the data, or a tuple of them; by default all.
        augment: An `Augment`, or any `(key, x) -> x` or `(key, x, y) -> (x, y)` of one instance, applied
            in training.
        low_memory: On CPU, slower matrix products, whose memory does not grow during a long program.
        smoothing: Moves this share of each class label's weight evenly onto all classes.
        group: The instances that share statistics in batch normalisation.
        mirror: In prediction, average the outputs for each image and its mirror image.
        bfloat16: Multiply in bfloat16. Weights and sums stay in float32.
        anchor: Weights shaped like `params`. The regulariser measures the distance from them, and not from 0.
        pretrained: The key paths of the weights that have been trained already, or True for all. fast-newton
            moves them with more care.
        class_weights: A factor on the loss for each class index.
    """

    model: Predictor | Callable[[PyTree, PyTree], PyTree]
    loss: str | LossFunction = "mse"
    C: float | None = None
    bsize: int | None = None
    devices: int | tuple[Any, ...] | None = None
    augment: Callable[..., PyTree] | None = None
    low_memory: bool = False
    _: dataclasses.KW_ONLY
    smoothing: float = 0.0
    group: int = 32
    mirror: bool = False
    bfloat16: bool = False
    anchor: PyTree = dataclasses.field(default=None, repr=False, compare=False, metadata={"traced": True})
    pretrained: bool | tuple[str, ...] = False
    class_weights: Any = dataclasses.field(default=None, compare=False, metadata={"traced": True})

    def __post_init__(self) -> None:
        as_predictor(self.model)
        if not callable(self.loss):
            check_choice("loss", self.loss, LOSSES)
        if not isinstance(self.C, jax.Array | None):
            check_real("C", self.C, "(0, inf]")
        if not isinstance(self.smoothing, jax.Array):
            check_real("smoothing", self.smoothing, "[0, 0]" if callable(self.loss) else "[0, 1)")
        check_int("group", self.group, least=2)
        if not isinstance(self.pretrained, bool):
            object.__setattr__(self, "pretrained", tuple(self.pretrained))
        for name, value in (("bsize", self.bsize), ("devices", self.devices)):
            if not isinstance(value, tuple | None):
                check_int(name, value)


def default_C(instances: int) -> float:
    """That of simpleNN's study. For a smaller set it grows, so that the weight decay 1 / (C l) does not."""
    return _STUDY_C * max(1.0, _STUDY_INSTANCES / instances)


def C_of(objective: Objective, y: Any, instances: int) -> Any:
    """The C that holds for a set of `instances` with targets like `y`."""
    if objective.C is not None:
        return objective.C
    has_classes = any(jnp.issubdtype(leaf.dtype, jnp.integer) for leaf in jax.tree.leaves(y))
    return default_C(instances) if has_classes and not callable(objective.loss) else math.inf


def model_of(objective: Objective) -> Predictor:
    return as_predictor(objective.model).in_groups(objective.group)


def preparation(objective: Objective) -> Callable[[PyTree], PyTree]:
    """The model's `prepare`, for the products that the objective's chunks will use."""

    def prepare(params: PyTree) -> PyTree:
        with multiplying(objective.bfloat16):
            return model_of(objective).prepare(params)

    return prepare


def plain_loss(objective: Objective) -> Loss:
    packing = model_of(objective).packing
    if callable(objective.loss):
        return OwnLoss(objective.loss, packing)
    return ByLeaf(LOSSES[objective.loss], packing) if packing else LOSSES[objective.loss]


def class_weight(objective: Objective, y: Array, dtype: Any) -> Array:
    weights = objective.class_weights
    return jnp.ones((), dtype) if weights is None else jnp.asarray(weights, dtype)[y]


def loss_of(objective: Objective) -> LossFunction:
    """With its smoothing and class weights."""
    loss = functools.partial(plain_loss(objective).value, smoothing=objective.smoothing)
    if objective.class_weights is None:
        return loss
    return lambda z, y: class_weight(objective, y, z.dtype) * loss(z, y)


def pretrained_paths(objective: Objective, params: PyTree) -> set[str]:
    return set(by_path(params) if objective.pretrained is True else objective.pretrained or ())


def is_random(objective: Objective) -> bool:
    """Whether f depends on a key, through dropout, augmentation or groups."""
    return objective.augment is not None or model_of(objective).is_random


def for_inputs(objective: Objective, params: PyTree, x: PyTree) -> Objective:
    """With the model that runs on batches like `x`. For a user's function, that finds its sites."""
    return dataclasses.replace(objective, model=model_of(objective).for_inputs(params, x, objective.group))
