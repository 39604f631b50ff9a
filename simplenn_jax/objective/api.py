"""The objective on a user's plain arrays, also inside `jax.jit`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from simplenn_jax.base.backend import current_backend
from simplenn_jax.base.compiling import call
from simplenn_jax.base.mapped import is_mapped
from simplenn_jax.base.trees import PyTree
from simplenn_jax.objective.checks import as_instances, as_weights, checked
from simplenn_jax.objective.examples import Examples, Instances, distribute, from_arrays
from simplenn_jax.objective.execution import Execution, execution_for
from simplenn_jax.objective.objective import Objective, model_of
from simplenn_jax.objective.values import value_and_gradient

# function(objective, params, data, key)
OverData = Callable[[Objective, PyTree, Examples, Any], Any]


def requested_execution(objective: Objective) -> Execution:
    backend = current_backend()._replace(low_memory=objective.low_memory)
    return execution_for(model_of(objective), objective.bsize, objective.devices, backend)


@functools.lru_cache(maxsize=64)  # One function object compiles once.
def _taking_arrays(function: OverData, execution: Execution) -> Callable[..., Any]:
    return lambda objective, params, arrays, key: function(
        objective, params, from_arrays(execution, *arrays), key
    )


def on_arrays(function: OverData, objective: Objective, params: PyTree, given: Instances, key: Any) -> Any:
    """Check the arrays and run `function` on them, compiled. `x` may instead be a solver's data."""
    if isinstance(given.x, Examples):
        return call(function, objective, params, given.x, key, backend=given.x.execution.backend)
    params, arrays = as_weights(params), as_instances(*given)
    objective = checked(objective, params, arrays.x, arrays.y)
    execution = requested_execution(objective)
    return call(
        _taking_arrays(function, execution), objective, params, arrays, key, backend=execution.backend
    )


def placed(
    objective: Objective, params: PyTree, x: PyTree, y: PyTree, weights: Any = None
) -> tuple[Objective, PyTree, Examples]:
    """The checked problem on the devices, for a function that runs several programs on it."""
    params, arrays = as_weights(params), jax.tree.map(np.asarray, as_instances(x, y, weights))
    objective = checked(objective, params, arrays.x, arrays.y)
    stream = any(map(is_mapped, jax.tree.leaves(arrays.x)))
    return objective, params, distribute(requested_execution(objective), *arrays, stream=stream)


def value_and_grad(
    objective: Objective,
    params: PyTree,
    x: PyTree,
    y: PyTree = None,
    *,
    key: Array | None = None,
    weights: Any = None,
) -> tuple[Array, PyTree]:
    """f and its gradient. `x`, `y` and `weights` are as for `fit`; `key` turns on dropout and augment.

    In a solver's `step`, pass its data or a `minibatch` as `x`, and no `y`.
    """
    return on_arrays(value_and_gradient, objective, params, Instances(x, y, weights), key)
