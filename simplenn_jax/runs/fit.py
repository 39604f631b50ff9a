"""Minimising an objective over plain arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simplenn_jax.base.errors import InputError, naming
from simplenn_jax.base.trees import PyTree
from simplenn_jax.data.images import blocks
from simplenn_jax.objective.objective import Objective, check_problem
from simplenn_jax.solvers.solver import Record, Solver
from simplenn_jax.training.build import build_loop
from simplenn_jax.training.loop import Fit
from simplenn_jax.training.observers import Callback
from simplenn_jax.training.settings import keyword_settings


def _checked(objective: Objective, params: PyTree, x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    x, y = np.asarray(x), np.asarray(y)
    for name, array in (("x", x), ("y", y)):
        if array.dtype.kind not in "biuf":
            raise InputError(f"{name} must hold numbers, not {array.dtype}; `train` takes labels of any kind")
    y = y.astype(np.int32) if y.dtype == bool else y
    check_problem(objective, params, x, y)
    for name, array in (("x", x), ("y", y)):
        for part in blocks(array) if array.dtype.kind == "f" else ():
            if len(bad := np.argwhere(~np.isfinite(array[part]))):
                raise InputError(f"instance {part.start + bad[0, 0]} (from 0) of {name} is NaN or infinite")
    return x, y


def fit(
    objective: Objective,
    solver: Solver,
    params: PyTree,
    x: Any,
    y: Any,
    *,
    key: Array,
    steps: int = 100,
    val: tuple[Any, Any] | None = None,
    time_max: float | None = None,
    callback: Callable[[Record], Any] | None = None,
    memory: str | int | None = None,
) -> Fit:
    """Minimise `objective` from `params`. The same arguments give the same bits.

    Args:
        x: Inputs, as the model should see them.
        y: Class indices, or float targets.
        steps: The most iterations for `NewtonCG`, or epochs for the other solvers.
        val: Validation inputs and targets. With them, the best weights are returned and not the last.
        time_max: The most seconds of training, without compiling and validation.
        callback: Gets each record of the history; returning True stops the run.
        memory: A budget such as "2GB"; by default what is free.
    """
    execution = {"chunk": objective.bsize, "devices": objective.devices, "low_memory": objective.low_memory}
    settings = keyword_settings(solver, {"steps": steps, "time_max": time_max, "memory": memory, **execution})
    params = jax.tree.map(jnp.asarray, params)
    x, y = _checked(objective, params, x, y)
    if val is not None:
        with naming("val"):
            val = _checked(objective, params, *val)
    loop = build_loop(settings, objective, params, lambda: (params, key), (x, y), val)
    observers = [Callback(callback)] if callback else []
    return loop.finish(loop.run(observers), observers)
