"""One way to call optax's transformations, some of which ask for more than a gradient and the weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.trees import PyTree


class _WithSlowWeights(NamedTuple):
    """Lookahead leaves it to its caller to keep a second set of weights."""

    inner: Any
    slow: PyTree


def _states(memory: Any, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(memory, lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def init(transformation: Any, params: PyTree) -> Any:
    pair = optax.LookaheadParams(params, params)
    try:
        looks_ahead = isinstance(jax.eval_shape(transformation.init, pair), optax.LookaheadState)
    except (TypeError, ValueError, AttributeError, KeyError):  # Such as a mask for the weights' own tree.
        looks_ahead = False
    if looks_ahead:
        return _WithSlowWeights(transformation.init(pair), params)
    memory = transformation.init(params)
    if _states(memory, optax.LookaheadState):
        raise InputError("optax.lookahead must be the outermost transformation; put the others inside it")
    return memory


def update(
    transformation: Any, gradient: PyTree, memory: Any, params: PyTree, f: Array, value: Callable[..., Array]
) -> tuple[PyTree, Any]:
    """The updates and the new state. `value` gives f on the same batch for other weights."""
    if isinstance(memory, _WithSlowWeights):
        pair = optax.LookaheadParams(params, memory.slow)
        updates, inner = transformation.update(gradient, memory.inner, pair)
        return updates.fast, _WithSlowWeights(inner, optax.apply_updates(memory.slow, updates.slow))
    if _states(memory, optax.contrib.SAMState):  # It refuses every other keyword.
        extra: dict[str, Any] = {"grad_fn": lambda params, _: jax.grad(value)(params)}
    else:  # For line searches, plateau schedules and Hessian estimates. The others pass them over.
        extra = {"value": f, "grad": gradient, "value_fn": value}
        extra |= {"obj_fn": value} if _states(memory, optax.contrib.SophiaState) else {}
    return optax.with_extra_args_support(transformation).update(gradient, memory, params, **extra)


def evaluation_point(memory: Any, params: PyTree) -> PyTree:
    """The weights to use, which need not be the `params` at which the next gradient is taken."""
    if isinstance(memory, _WithSlowWeights):
        return memory.slow
    for state in _states(memory, optax.contrib.ScheduleFreeState):
        return optax.contrib.schedule_free_eval_params(state, params)
    for state in _states(memory, optax.contrib.SAMState):
        if (
            state.cache is not None
        ):  # Between two of its true steps, SAM stands at weights that it made worse.
            return optax.tree.where(jnp.equal(state.steps_since_sync, 0), params, state.cache)
    return params
