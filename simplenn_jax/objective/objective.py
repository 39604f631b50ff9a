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
from simplenn_jax.base.errors import InputError, check_choice, check_int, check_real
from simplenn_jax.base.trees import PyTree, by_path, dtype_of
from simplenn_jax.models.function import as_predictor
from simplenn_jax.models.protocol import Predictor
from simplenn_jax.objective.augment import Augment
from simplenn_jax.objective.losses import LOSSES, Loss, LossFunction, OwnLoss

# simpleNN's study took this C for this many instances.
_STUDY_C, _STUDY_INSTANCES = 0.01, 50_000


@hyperparameters
@dataclasses.dataclass(frozen=True)
class Objective:
    """f(params) = ||params||^2 / (2 C l) + the mean loss over l instances.

    `bsize`, `devices` and `low_memory` are no part of f. They ask for an `Execution`.

    Attributes:
        model: A `Network`, what `wrap` gives, or any `apply(params, x)` from a batch to its outputs.
        loss: "mse", "cross-entropy", or a convex `loss(z, y)` of one instance that gives a scalar.
        C: Larger regularises less; `math.inf` not at all. By default it is `default_C(l)` for class indices
            under a named loss. Float targets and a loss of your own have no regulariser by default.
        bsize: Instances that a device works on at once. It changes speed, memory and rounding only.
        devices: How many devices share the data, or a tuple of them; by default all.
        augment: An `Augment`, or any `(key, x) -> x` of one instance, applied in training.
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

    model: Predictor | Callable[[PyTree, Array], Array]
    loss: str | LossFunction = "mse"
    C: float | None = None
    bsize: int | None = None
    devices: int | tuple[Any, ...] | None = None
    augment: Callable[[Array, Array], Array] | None = None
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
    has_classes = not callable(objective.loss) and jnp.issubdtype(y.dtype, jnp.integer)
    return default_C(instances) if has_classes else math.inf


def model_of(objective: Objective) -> Predictor:
    return as_predictor(objective.model).in_groups(objective.group)


def preparation(objective: Objective) -> Callable[[PyTree], PyTree]:
    """The model's `prepare`, for the products that the objective's chunks will use."""

    def prepare(params: PyTree) -> PyTree:
        with multiplying(objective.bfloat16):
            return model_of(objective).prepare(params)

    return prepare


def plain_loss(objective: Objective) -> Loss:
    return OwnLoss(objective.loss) if callable(objective.loss) else LOSSES[objective.loss]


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


def as_weights(params: PyTree) -> PyTree:
    try:
        return jax.tree.map(jnp.asarray, params)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"params must be a pytree of arrays ({error}); for a Flax or Equinox module, use snn.wrap"
        ) from None


def for_inputs(objective: Objective, params: PyTree, x: Any) -> Objective:
    """With the model that runs on batches like `x`. For a user's function, that finds its sites."""
    return dataclasses.replace(objective, model=model_of(objective).for_inputs(params, x, objective.group))


def checked(objective: Objective, params: PyTree, x: Any, y: Any) -> Objective:
    """`for_inputs`, or a refusal of a model, loss and data whose shapes do not belong together."""
    dtypes = {str(leaf.dtype) for leaf in jax.tree.leaves(params)}
    if dtypes not in ({"float32"}, {"float64"}):
        raise InputError(
            f"params must be arrays, all float32 or all float64, not {sorted(dtypes)}; "
            "for a module with other leaves, use snn.wrap"
        )
    if objective.bfloat16 and dtypes != {"float32"}:
        raise InputError("bfloat16 goes with float32 weights, and not with float64")
    if not x.shape or not y.shape or x.shape[0] != y.shape[0] or x.shape[0] == 0:
        raise InputError(f"x and y need the same number of instances, 1 or more, not {x.shape} and {y.shape}")
    shape = model_of(objective).output_shape(params, x)
    if objective.anchor is not None and _layout(objective.anchor) != _layout(params):
        raise InputError("the anchor must have the structure and the shapes of params")
    if unknown := pretrained_paths(objective, params) - by_path(params).keys():
        raise InputError(
            f"pretrained names {min(unknown)!r}, but the paths are like {min(by_path(params))!r}"
        )
    classes = jnp.issubdtype(y.dtype, jnp.integer) and y.ndim == 1
    if objective.class_weights is not None and not (
        classes and getattr(objective.class_weights, "shape", None) == shape
    ):
        raise InputError(f"class_weights must be an array of shape {shape}, and go with class indices")
    if objective.loss == "cross-entropy" and (*shape[-1:], 1)[0] == 1:
        raise InputError(
            "cross-entropy takes a softmax, which for one output is always 1; give the model an output for "
            "each class, or use loss=optax.sigmoid_binary_cross_entropy on one logit of shape ()"
        )
    _check_targets_stay_put(objective, x, y)
    if callable(objective.loss):
        _check_loss(objective.loss, jax.ShapeDtypeStruct(shape, dtype_of(params)), y)
    elif jnp.issubdtype(y.dtype, jnp.integer):
        _check_classes(y, shape)
    elif y.shape[1:] != shape and not math.prod(shape) == math.prod(y.shape[1:]) == 1:
        raise InputError(
            f"the model's outputs have shape {(len(y), *shape)}, but the float targets {y.shape}; "
            "class labels must be integers"
        )
    return for_inputs(objective, params, x)


def _check_targets_stay_put(objective: Objective, x: Any, y: Any) -> None:
    """Flips and shifts move only the input, which would part it from a target that is an image too."""
    augment = objective.augment
    moves = objective.mirror or (isinstance(augment, Augment) and (augment.flip or augment.shift))
    has_flat_image = y.ndim == 2 and y.shape[1] > 1 and y.shape[1] % math.prod(x.shape[1:3]) == 0
    if moves and (y.ndim > 2 or has_flat_image):
        raise InputError(
            f"the targets are images of shape {y.shape[1:]}, and flips, shifts and `mirror` would move only "
            "the inputs; leave them out, and add moved copies of both to the data"
        )


def _layout(tree: PyTree) -> Any:
    return jax.tree.flatten(jax.tree.map(lambda leaf: str(jnp.shape(leaf)), tree))


def _check_loss(loss: LossFunction, z: jax.ShapeDtypeStruct, y: Any) -> None:
    given = f"one instance's outputs of shape {z.shape} and target of shape {y.shape[1:]}"
    dtype = z.dtype if jnp.issubdtype(y.dtype, jnp.floating) else y.dtype
    try:
        value = jax.eval_shape(loss, z, jax.ShapeDtypeStruct(y.shape[1:], dtype))
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"the loss fails on {given}: {error}") from error
    if value.shape != ():
        raise InputError(f"for {given} the loss must give a scalar, not shape {value.shape}")


def _check_classes(y: Any, shape: tuple[int, ...]) -> None:
    if y.ndim != 1 or len(shape) != 1:
        raise InputError(
            f"class indices must have shape (n,) and outputs (n, classes), not {y.shape} and "
            f"{(len(y), *shape)}; targets of a regression must be floats"
        )
    if not isinstance(y, jax.core.Tracer) and (y.min() < 0 or y.max() >= shape[0]):
        raise InputError(
            f"class indices run from {y.min()} to {y.max()}, but the model's outputs have shape "
            f"{(len(y), *shape)}; use 0 to {shape[0] - 1}, or float targets"
        )
