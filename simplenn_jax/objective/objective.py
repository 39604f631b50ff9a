"""The function that is minimised."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from simplenn_jax.compiling import hyperparameters
from simplenn_jax.errors import InputError, check_choice, check_int, check_real
from simplenn_jax.network.layer import Pass, PyTree
from simplenn_jax.network.network import Network, check_call, param_shapes, prepare, scores
from simplenn_jax.objective.losses import LOSSES, Loss

AXIS = "data"


@hyperparameters("C")
@dataclasses.dataclass(frozen=True)
class Objective:
    """f(params) = ||params||^2 / (2 C l) + the mean loss over l instances.

    Attributes:
        model: A `Network`, or any `apply(params, x)` that maps a batch to a batch of outputs.
        loss: "mse", "cross-entropy", or a convex `loss(z, y)` of one instance that gives a scalar.
        C: Larger regularises less; `math.inf` not at all.
        bsize: Instances that a device works on at once. It changes speed, memory and rounding only.
        devices: How many devices share the data, or a tuple of them; by default all.
        augment: An `Augment`, or any `(key, x) -> x` of one instance, applied in training.
        low_memory: On CPU, slower matrix products, whose memory does not grow during a long program.
    """

    model: Network | Callable[[PyTree, Array], Array]
    loss: str | Loss = "mse"
    C: float = 0.01
    bsize: int | None = None
    devices: int | tuple[Any, ...] | None = None
    augment: Callable[[Array, Array], Array] | None = None
    low_memory: bool = False

    def __post_init__(self) -> None:
        if not callable(self.model):
            raise InputError(
                f"the model must be a Network or a function apply(params, x), not {self.model!r}"
            )
        if not callable(self.loss):
            check_choice("loss", self.loss, LOSSES)
        if not isinstance(self.C, jax.Array):
            check_real("C", self.C, "(0, inf]")
        for name in ("bsize", "devices"):
            if not isinstance(getattr(self, name), tuple | None):
                check_int(name, getattr(self, name))


def loss_of(objective: Objective) -> Loss:
    return LOSSES[objective.loss] if isinstance(objective.loss, str) else objective.loss


def is_random(objective: Objective) -> bool:
    """Whether f depends on a key, through dropout or augmentation."""
    layers = objective.model.layers if isinstance(objective.model, Network) else ()
    return objective.augment is not None or any(layer.is_random for layer in layers)


def mesh_of(objective: Objective) -> Mesh:
    if isinstance(objective.devices, tuple):
        return Mesh(np.array(objective.devices), (AXIS,))
    if (objective.devices or 0) > jax.device_count():
        raise InputError(
            f"{objective.devices} devices were asked for, but JAX has {jax.device_count()}; "
            f"on CPU, call configure(devices={objective.devices}) first"
        )
    return Mesh(np.array(jax.devices()[: objective.devices]), (AXIS,))


def chunk_size(objective: Objective) -> int:
    """`bsize`, or the rule: activations that fit a core's cache, or enough to fill an accelerator."""
    if objective.bsize is not None:
        return objective.bsize
    cpu = jax.default_backend() == "cpu"
    if not isinstance(objective.model, Network):
        return 64 if cpu else 1024
    activations = sum(math.prod(shape) for shape in objective.model.shapes)
    # Each chunk reads every weight and adds a whole gradient, so many weights need many images.
    weights = sum(leaf.size for leaf in jax.tree.leaves(param_shapes(objective.model)))
    fitting = max((2**20 if cpu else 2**28) // activations, min(weights // 2**15, 64), 4)
    return min(1 << (fitting.bit_length() - 1), 256 if cpu else 2048)


def dtype_of(params: PyTree) -> Any:
    return jax.tree.leaves(params)[0].dtype


def prepared_weights(objective: Objective, params: PyTree) -> PyTree:
    """What `outputs` takes in place of `params`; linear in them."""
    return prepare(objective.model, params) if isinstance(objective.model, Network) else params


def to_params(objective: Objective, params: PyTree, cotangent: PyTree) -> PyTree:
    """The transpose of `prepared_weights`."""
    return jax.vjp(lambda p: prepared_weights(objective, p), params)[1](cotangent)[0]


def outputs(objective: Objective, prepared: PyTree, x: Array, keys: Array | None = None) -> Array:
    if isinstance(objective.model, Network):
        return scores(objective.model, prepared, x, Pass(keys))
    with jax.named_scope("feedforward"):
        return objective.model(prepared, x)


def check_problem(objective: Objective, params: PyTree, x: Any, y: Any) -> None:
    """Refuse a model, loss and data whose shapes do not belong together."""
    dtypes = {str(getattr(leaf, "dtype", type(leaf).__name__)) for leaf in jax.tree.leaves(params)}
    if dtypes not in ({"float32"}, {"float64"}):
        raise InputError(f"params must be arrays, all float32 or all float64, not {sorted(dtypes)}")
    if not x.shape or not y.shape or x.shape[0] != y.shape[0] or x.shape[0] == 0:
        raise InputError(f"x and y need the same number of instances, 1 or more, not {x.shape} and {y.shape}")
    if isinstance(objective.model, Network):
        check_call(objective.model, params, x.shape)
        shape = objective.model.shapes[-1]
    else:
        shape = _output_shape(objective.model, params, x)
    if callable(objective.loss):
        _check_loss(objective.loss, jax.ShapeDtypeStruct(shape, dtype_of(params)), y)
    elif jnp.issubdtype(y.dtype, jnp.integer):
        _check_classes(y, shape)
    elif y.shape[1:] != shape and not math.prod(shape) == math.prod(y.shape[1:]) == 1:
        raise InputError(
            f"the model's outputs have shape {(len(y), *shape)}, but the float targets {y.shape}; "
            "class labels must be integers"
        )


def _output_shape(apply: Callable[..., Any], params: PyTree, x: Any) -> tuple[int, ...]:
    dtype = dtype_of(params) if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
    shape: tuple[int, ...] = ()
    for n in (2, 3):  # Two sizes, so that a fixed axis cannot pass for the batch.
        batch = jax.ShapeDtypeStruct((n, *x.shape[1:]), dtype)
        try:
            z = jax.eval_shape(apply, params, batch)
        except (TypeError, ValueError) as error:
            raise InputError(f"the model fails on a batch of shape {batch.shape}: {error}") from error
        if not isinstance(z, jax.ShapeDtypeStruct) or z.shape[:1] != (n,):
            got = jax.tree.map(lambda leaf: leaf.shape, z)
            raise InputError(f"for a batch of shape {batch.shape} the model must give ({n}, ...), not {got}")
        shape = z.shape[1:]
    return shape


def _check_loss(loss: Loss, z: jax.ShapeDtypeStruct, y: Any) -> None:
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
