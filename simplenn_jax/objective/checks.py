"""Refusing a model, loss and data that do not belong together."""

import math
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.instances import as_arrays, common_length, instance_of, is_array, shapes_text
from simplenn_jax.base.trees import PyTree, Shape, by_path, dtype_of
from simplenn_jax.objective.augment import Augment, is_label_map, takes_targets
from simplenn_jax.objective.examples import Instances
from simplenn_jax.objective.objective import Objective, for_inputs, model_of, plain_loss, pretrained_paths


def as_weights(params: PyTree) -> PyTree:
    try:
        return jax.tree.map(jnp.asarray, params)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"params must be a pytree of arrays ({error}); for a Flax or Equinox module, use snn.wrap"
        ) from None


def _stacked(given: PyTree) -> PyTree:
    """A list of arrays of one shape is a list of instances. Several inputs come as a tuple or a dict."""
    is_list = type(given) is list and all(map(is_array, given)) and len({a.shape for a in given}) == 1
    return np.stack(given) if is_list else as_arrays(given)


def as_instances(x: PyTree, y: PyTree = None, weights: Any = None) -> Instances:
    """As arrays of one length. The weights are divided by their mean."""
    x, y, weights = _stacked(x), _stacked(y), as_arrays(weights)
    if x is None:
        raise InputError("x is None; only y may be")
    count = common_length({"x": x, "y": y})
    return Instances(x, y, None if weights is None else relative_weights(weights, count))


def relative_weights(weights: Any, count: int) -> Any:
    if not is_array(weights) or weights.shape != (count,) or weights.dtype.kind not in "biuf":
        raise InputError(
            f"weights must be a number for each of {count} instances, not {shapes_text(weights)}"
        )
    if not isinstance(weights, jax.core.Tracer):
        weights = np.asarray(weights, float)
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise InputError("weights must be finite, none negative, and not all zero")
    weights = weights.astype(jnp.result_type(float))
    return weights / weights.mean()


def _layout(tree: PyTree) -> Any:
    return jax.tree.flatten(jax.tree.map(lambda leaf: str(jnp.shape(leaf)), tree))


def _check_params(objective: Objective, params: PyTree) -> None:
    dtypes = {str(leaf.dtype) for leaf in jax.tree.leaves(params)}
    if dtypes not in ({"float32"}, {"float64"}):
        raise InputError(
            f"params must be arrays, all float32 or all float64, not {sorted(dtypes)}; "
            "for a module with other leaves, use snn.wrap"
        )
    if objective.bfloat16 and dtypes != {"float32"}:
        raise InputError("bfloat16 goes with float32 weights, and not with float64")
    if objective.anchor is not None and _layout(objective.anchor) != _layout(params):
        raise InputError("the anchor must have the structure and the shapes of params")
    if unknown := pretrained_paths(objective, params) - by_path(params).keys():
        raise InputError(
            f"pretrained names {min(unknown)!r}, but the paths are like {min(by_path(params))!r}"
        )


def _check_targets_move_along(objective: Objective, x: PyTree, y: PyTree) -> None:
    """Flips and shifts know how to move labels of pixels. A target that is another image may be a flow."""
    augment = objective.augment
    moves = isinstance(augment, Augment) and (augment.flip or augment.shift) and not is_label_map(y, x)
    if not moves and not objective.mirror:
        return
    if not is_array(x):
        raise InputError("flips, shifts and `mirror` need images as x; give augment a function of your own")
    for target in jax.tree.leaves(y):
        width = target.shape[1] if target.ndim == 2 else 1
        if target.ndim > 2 or (width > 1 and width % math.prod(x.shape[1:3]) == 0):
            raise InputError(
                f"the targets are images of shape {target.shape[1:]}, and flips, shifts and `mirror` would "
                "move only the inputs; leave them out, and give augment a function (key, x, y) -> (x, y)"
            )


def _as_computed(instance: PyTree, dtype: Any) -> PyTree:
    def one(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        is_real = jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.update(dtype=dtype if is_real else jax.dtypes.canonicalize_dtype(leaf.dtype))

    return jax.tree.map(one, instance)


def _check_paired_augment(augment: Any, x: PyTree, y: PyTree) -> None:
    try:
        moved = jax.eval_shape(lambda x, y: augment(jax.random.key(0), x, y), x, y)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise InputError(f"augment fails on one instance of shapes {shapes_text((x, y))}: {error}") from error
    if not isinstance(moved, tuple) or jax.tree.structure(moved) != jax.tree.structure((x, y)):
        raise InputError(f"augment takes (key, x, y), so it must give (x, y), not {shapes_text(moved)}")


def _check_own_loss(objective: Objective, z: jax.ShapeDtypeStruct, y: PyTree) -> None:
    packing = model_of(objective).packing
    outputs = jax.eval_shape(packing.unpacked, z) if packing else z
    given = f"one instance's outputs of shape {shapes_text(outputs)} and target of shape {shapes_text(y)}"
    try:
        value = jax.eval_shape(plain_loss(objective).value, z, y)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise InputError(f"the loss fails on {given}: {error}") from error
    if getattr(value, "shape", None) != ():
        raise InputError(f"for {given} the loss must give a scalar, not shape {shapes_text(value)}")


def _check_classes(loss: str, y: Any, shape: Shape) -> None:
    outputs, has_positions = (len(y), *shape), y.ndim > 1
    if y.shape != outputs[:-1] or (has_positions and loss != "cross-entropy"):
        raise InputError(
            f"class indices must have shape (n,) and outputs (n, classes), not {y.shape} and {outputs}; "
            "cross-entropy also takes (n, ...) and (n, ..., classes); targets of a regression must be floats"
        )
    if not isinstance(y, jax.core.Tracer) and (y.max() >= shape[-1] or (y.min() < 0 and not has_positions)):
        raise InputError(
            f"class indices run from {y.min()} to {y.max()}, but the model's outputs have shape {outputs}; "
            f"use 0 to {shape[-1] - 1}, {'and -1 for none' if has_positions else 'or float targets'}"
        )


def _are_signs(y: Any) -> bool:
    return jnp.issubdtype(y.dtype, jnp.floating) and (
        isinstance(y, jax.core.Tracer) or bool((abs(y) == 1).all())
    )


def _check_named_loss(loss: str, y: Any, shape: Shape) -> None:
    if loss == "cross-entropy" and (*shape[-1:], 1)[0] == 1:
        raise InputError(
            "cross-entropy takes a softmax, which for one output is always 1; give the model an output for "
            "each class, or use loss=optax.sigmoid_binary_cross_entropy on one logit of shape ()"
        )
    if y is None:
        if loss != "mse":
            raise InputError(f"{loss} needs targets, but y is None")
    elif loss == "logistic" and not _are_signs(y):
        raise InputError(
            "the logistic loss takes a float target of 1.0 or -1.0 for each output; give 2.0 * y - 1"
        )
    elif jnp.issubdtype(y.dtype, jnp.integer):
        _check_classes(loss, y, shape)
    elif y.shape[1:] != shape and not math.prod(shape) == math.prod(y.shape[1:]) == 1:
        raise InputError(
            f"the model's outputs have shape {(len(y), *shape)}, but the float targets {y.shape}; "
            "class labels must be integers"
        )


def _check_loss(objective: Objective, y: PyTree, shape: Shape, dtype: Any) -> None:
    if callable(objective.loss):
        _check_own_loss(objective, jax.ShapeDtypeStruct(shape, dtype), _as_computed(instance_of(y), dtype))
        return
    packing = model_of(objective).packing
    structure, shapes = packing or (jax.tree.structure(0), [shape])
    if y is not None and jax.tree.structure(y) != structure:
        raise InputError(
            f"{objective.loss} needs targets like the outputs, which are {structure.unflatten(shapes)} "
            f"for an instance, but y is {shapes_text(y)}; give a loss of your own, or snn.wrap a module"
        )
    for target, part in zip(jax.tree.leaves(y) or [None] * len(shapes), shapes, strict=True):
        _check_named_loss(objective.loss, target, part)


def checked(objective: Objective, params: PyTree, x: PyTree, y: PyTree) -> Objective:
    """`for_inputs`, or a refusal. `x` and `y` come from `as_instances`."""
    _check_params(objective, params)
    shape, dtype = model_of(objective).output_shape(params, x), dtype_of(params)
    has_classes = is_array(y) and jnp.issubdtype(y.dtype, jnp.integer) and y.ndim == 1
    if objective.class_weights is not None and not (
        has_classes and getattr(objective.class_weights, "shape", None) == shape
    ):
        raise InputError(f"class_weights must be an array of shape {shape}, and go with class indices")
    _check_targets_move_along(objective, x, y)
    if objective.augment is not None and takes_targets(objective.augment):
        one_x = instance_of(model_of(objective).batch_like(params, instance_of(x), 1))
        _check_paired_augment(objective.augment, one_x, _as_computed(instance_of(y), dtype))
    objective = for_inputs(objective, params, x)
    _check_loss(objective, y, shape, dtype)
    return objective
