"""Minimising an objective over plain arrays."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from simplenn_jax.base.errors import InputError, naming
from simplenn_jax.base.mapped import blocks
from simplenn_jax.base.trees import PyTree, dtype_of
from simplenn_jax.config.config import configured, keyword_flags
from simplenn_jax.config.options import for_json
from simplenn_jax.objective.objective import C_of, Objective, as_weights, checked, model_of
from simplenn_jax.runs.request import Request
from simplenn_jax.runs.stages.minimise import minimise
from simplenn_jax.runs.stages.opening import opened
from simplenn_jax.runs.stages.resolve import Problem
from simplenn_jax.solvers.solver import Record, Solver
from simplenn_jax.store.fingerprint import describe_arrays, fingerprint
from simplenn_jax.tasks.classification import Classification
from simplenn_jax.tasks.task import Task, Unlabelled
from simplenn_jax.training.build import Arrays, build_loop
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.peak import Workload
from simplenn_jax.training.plan import planned
from simplenn_jax.training.verdict import Fit


def _checked(
    objective: Objective, params: PyTree, x: Any, y: Any
) -> tuple[Objective, tuple[np.ndarray, np.ndarray]]:
    x, y = np.asarray(x), np.asarray(y)
    for name, array in (("x", x), ("y", y)):
        if array.dtype.kind not in "biuf":
            raise InputError(f"{name} must hold numbers, not {array.dtype}; `train` takes labels of any kind")
    y = y.astype(np.int32) if y.dtype == bool else y
    objective = checked(objective, params, x, y)
    for name, array in (("x", x), ("y", y)):
        for part in blocks(array) if array.dtype.kind == "f" else ():
            if len(bad := np.argwhere(~np.isfinite(array[part]))):
                raise InputError(f"instance {part.start + bad[0, 0]} (from 0) of {name} is NaN or infinite")
    return objective, (x, y)


def _task(objective: Objective, params: PyTree, x: np.ndarray, y: np.ndarray) -> Task:
    """Under a loss of one's own, whole numbers are classes only if each names one of several outputs."""
    shape = model_of(objective).output_shape(params, x)
    if y.dtype.kind in "iu" and y.ndim == len(shape) == 1 and max(y.max(), 1) < shape[0]:
        return Classification(np.arange(shape[0]), balance=objective.class_weights is not None)
    return Unlabelled(np.arange(0))


def _description(loop: Loop, key: Array, training: Arrays, val: Arrays | None) -> dict[str, Any]:
    """For config.json. The objective and the key stand in for the settings that would make them."""
    objective = loop.objective
    settings = {
        name: for_json(getattr(objective, name)) for name in ("C", "smoothing", "group", "mirror", "bfloat16")
    }
    settings["loss"] = "own" if callable(objective.loss) else objective.loss
    return {
        "settings": settings | {"seed": None, "float64": dtype_of(loop.params).itemsize == 8},
        "network": None,
        "data": {"data": describe_arrays(*training), "val": val and describe_arrays(*val), "test": None},
        "initial_sha256": None,
        "problem": fingerprint(objective, loop.solver, loop.params, key, *training),
    }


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
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    keep: str | None = None,
) -> Fit:
    """Minimise `objective` from `params`. The same arguments give the same bits.

    Args:
        x: Inputs, as the model should see them.
        y: Class indices, or float targets.
        steps: The most iterations for `NewtonCG`, or epochs for the other solvers.
        val: Validation inputs and targets. The last weights are returned, unless earlier ones validated
            better by more than chance.
        time_max: The most seconds of training, without compiling and validation.
        callback: Gets each record of the history; returning True stops the run.
        memory: A budget such as "2GB"; by default what is free.
        out: A run folder, for checkpoints, the history and the weights. Without one, nothing is written.
        resume: Go on from the checkpoint in `out`, if it has one. All else but the limits must be as it was.
        keep: "best" returns the weights that validated best, however small their lead.
    """
    request = Request.from_python(out, resume, callback)
    recorded = request.recorded({"data": x})
    execution = {
        "chunk": objective.bsize,
        "devices": objective.devices,
        "low_memory": objective.low_memory or None,
    }
    limits = {"steps": steps, "time_max": time_max, "memory": memory}
    given = keyword_flags(limits, solver=solver, keep=keep, **execution)
    # The objective holds the loss, which may be a function.
    config = configured(given, recorded and recorded.record["settings"] | {"loss": None})

    params = as_weights(params)
    objective, training = _checked(objective, params, x, y)
    if objective.C is None:
        C = config.learning.C or C_of(objective, training[1], len(training[1]))
        objective = dataclasses.replace(objective, C=C)
    if val is not None:
        with naming("val"):
            _, val = _checked(objective, params, *val)
    plan = planned(config, model_of(objective), params, Workload.of(training[0], val and val[0]))
    loop = build_loop(plan, objective, _task(objective, params, *training), (params, key), training, val)
    problem = Problem(loop, _description(loop, key, training, val) if request.out else {})
    with opened(problem, request, recorded) as keeper:
        outcome = minimise(keeper)
        keeper.conclude(outcome)
    return outcome.fit()
