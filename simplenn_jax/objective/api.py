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
from simplenn_jax.objective.examples import Examples, distribute, from_arrays
from simplenn_jax.objective.execution import Execution, execution_for
from simplenn_jax.objective.objective import Objective, as_weights, checked, model_of
from simplenn_jax.objective.values import value_and_gradient

# function(objective, params, data, key)
OverData = Callable[[Objective, PyTree, Examples, Any], Any]


def requested_execution(objective: Objective) -> Execution:
    backend = current_backend()._replace(low_memory=objective.low_memory)
    return execution_for(model_of(objective), objective.bsize, objective.devices, backend)


@functools.lru_cache(maxsize=64)  # One function object compiles once.
def _taking_arrays(function: OverData, execution: Execution) -> Callable[..., Any]:
    return lambda objective, params, x, y, key: function(objective, params, from_arrays(execution, x, y), key)


def as_arrays(*given: Any) -> list[Any]:
    return [array if isinstance(array, jax.Array) else np.asarray(array) for array in given]


def on_arrays(function: OverData, objective: Objective, params: PyTree, x: Any, y: Any, key: Any) -> Any:
    """Check the arrays and run `function` on them, compiled. `x` may instead be a solver's data."""
    if isinstance(x, Examples):
        return call(function, objective, params, x, key, backend=x.execution.backend)
    params, (x, y) = as_weights(params), as_arrays(x, y)
    objective = checked(objective, params, x, y)
    execution = requested_execution(objective)
    function_of_arrays = _taking_arrays(function, execution)
    return call(function_of_arrays, objective, params, x, y, key, backend=execution.backend)


def placed(objective: Objective, params: PyTree, x: Any, y: Any) -> tuple[Objective, PyTree, Examples]:
    """The checked problem on the devices, for a function that runs several programs on it."""
    params, x, y = as_weights(params), np.asarray(x), np.asarray(y)
    objective = checked(objective, params, x, y)
    return objective, params, distribute(requested_execution(objective), x, y, stream=is_mapped(x))


def value_and_grad(
    objective: Objective, params: PyTree, x: Any, y: Any = None, *, key: Array | None = None
) -> tuple[Array, PyTree]:
    """f and its gradient. `y` holds class indices or float targets; `key` turns on dropout and augment.

    In a solver's `step`, pass its data or a `minibatch` as `x`, and no `y`.
    """
    return on_arrays(value_and_gradient, objective, params, x, y, key)
