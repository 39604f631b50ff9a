"""Minimising an objective over plain arrays."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simplenn_jax.data.images import blocks
from simplenn_jax.errors import InputError, naming
from simplenn_jax.memory.peak import Workload
from simplenn_jax.memory.plan import apply_plan, choose
from simplenn_jax.network.layer import PyTree
from simplenn_jax.objective.examples import distribute
from simplenn_jax.objective.objective import Objective, check_problem, mesh_of
from simplenn_jax.runs.hosts import from_leader
from simplenn_jax.runs.loop import Callback, Fit, Limits, Loop, Record
from simplenn_jax.solvers.solver import Solver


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


def planned(
    objective: Objective,
    solver: Solver,
    params: PyTree,
    work: Workload,
    memory: str | int | None = None,
    matrix_free: bool = False,
) -> tuple[Objective, Solver, dict[str, Any]]:
    """Both with the choices that fit `memory`, and the plan. Every process gets the leader's."""
    plan = from_leader(lambda: choose(objective, solver, params, work, memory, matrix_free))
    return *apply_plan(plan, objective, solver), plan


def prepared_loop(
    objective: Objective,
    solver: Solver,
    params: PyTree,
    key: Array,
    data: tuple[np.ndarray, np.ndarray],
    val: tuple[np.ndarray, np.ndarray] | None,
    memory: str | int | None,
    matrix_free: bool = False,
) -> Loop:
    """Plan within `memory`, and place the checked arrays on the devices."""
    x = data[0]
    work = Workload(len(x), x.shape[1:], x.dtype, held_out=0 if val is None else len(val[0]))
    objective, solver, plan = planned(objective, solver, params, work, memory, matrix_free)
    place = functools.partial(distribute, mesh_of(objective), stream=plan["stream"])
    return Loop(objective, solver, params, place(*data), place(*val) if val else None, key)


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
    limits, params = Limits(steps, time_max), jax.tree.map(jnp.asarray, params)
    x, y = _checked(objective, params, x, y)
    if val is not None:
        with naming("val"):
            val = _checked(objective, params, *val)
    loop = prepared_loop(objective, solver, params, key, (x, y), val, memory)
    observers = [Callback(callback)] if callback else []
    return loop.finish(loop.run(limits, observers), observers)
