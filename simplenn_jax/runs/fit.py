"""Minimising an objective over plain arrays."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from simplenn_jax.base.errors import naming
from simplenn_jax.base.instances import check_finite, check_numbers, is_array, length
from simplenn_jax.base.trees import PyTree, dtype_of
from simplenn_jax.config.config import configured, keyword_flags
from simplenn_jax.config.options import for_json
from simplenn_jax.objective.checks import as_instances, as_weights, checked
from simplenn_jax.objective.examples import Instances
from simplenn_jax.objective.objective import C_of, Objective, model_of
from simplenn_jax.runs.request import Request
from simplenn_jax.runs.sharing import objective_as_before, solver_as_before
from simplenn_jax.runs.stages.minimise import minimise
from simplenn_jax.runs.stages.opening import opened
from simplenn_jax.runs.stages.resolve import Problem
from simplenn_jax.runs.surroundings import surroundings
from simplenn_jax.solvers.solver import Record, Solver
from simplenn_jax.store.fingerprint import describe_arrays, fingerprint
from simplenn_jax.tasks.classification import Classification
from simplenn_jax.tasks.task import Task, Unlabelled
from simplenn_jax.training.build import build_loop
from simplenn_jax.training.evaluation import Metrics
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.peak import Workload
from simplenn_jax.training.plan import planned
from simplenn_jax.training.verdict import Fit


def _checked(objective: Objective, params: PyTree, *given: Any) -> tuple[Objective, Instances]:
    x, y, weights = jax.tree.map(np.asarray, as_instances(*given))
    check_numbers({"x": x, "y": y})
    y = jax.tree.map(lambda array: array.astype(np.int32) if array.dtype == bool else array, y)
    objective = checked(objective, params, x, y)
    check_finite({"x": x, "y": y})
    return objective, Instances(x, y, weights)


def _task(objective: Objective, params: PyTree, x: PyTree, y: PyTree) -> Task:
    """Under a loss of one's own, whole numbers are classes only if each names one of several outputs."""
    model = model_of(objective)
    shape, has_indices = model.output_shape(params, x), is_array(y) and y.dtype.kind in "iu"
    if has_indices and not model.packing and y.ndim == len(shape) == 1 and max(y.max(), 1) < shape[0]:
        return Classification(np.arange(shape[0]), balance=objective.class_weights is not None)
    return Unlabelled(np.arange(0))


def _description(loop: Loop, key: Array, training: Instances, val: Instances | None) -> dict[str, Any]:
    """For config.json. The objective and the key stand in for the settings that would make them."""
    objective = loop.objective
    settings = {
        name: for_json(getattr(objective, name)) for name in ("C", "smoothing", "group", "mirror", "bfloat16")
    }
    settings["loss"] = "own" if callable(objective.loss) else objective.loss
    return {
        "settings": settings | {"seed": None, "float64": dtype_of(loop.params).itemsize == 8},
        "network": None,
        "data": {"data": describe_arrays(training), "val": val and describe_arrays(val), "test": None},
        "initial_sha256": None,
        "problem": fingerprint(objective, loop.solver, loop.params, key, training.x, training.y),
    }


def fit(
    objective: Objective,
    solver: Solver,
    params: PyTree,
    x: PyTree,
    y: PyTree = None,
    *,
    key: Array,
    steps: int = 100,
    val: tuple[Any, ...] | None = None,
    time_max: float | None = None,
    callback: Callable[[Record], Any] | None = None,
    memory: str | int | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    keep: str | None = None,
    weights: Any = None,
    metrics: Metrics | None = None,
) -> Fit:
    """Minimise `objective` from `params`. The same arguments give the same bits.

    Args:
        x: Inputs, as the model should see them: an array, or a pytree of arrays with a common first axis.
        y: Class indices, float targets, a pytree of them, or None.
        steps: The most iterations for `NewtonCG` and `LevenbergMarquardt`, or epochs for the other solvers.
        val: Validation inputs, targets and perhaps `weights`. The last weights are returned, unless earlier
            ones validated better by more than chance.
        time_max: The most seconds of training, without compiling and validation.
        callback: Gets each record of the history; returning True stops the run.
        memory: A budget such as "2GB"; by default what is free.
        out: A run folder, for checkpoints, the history and the weights. Without one, nothing is written.
        resume: Go on from the checkpoint in `out`, if it has one. All else but the limits must be as it was.
        keep: "best" returns the weights that validated best, however small their lead.
        weights: A number for each instance. f takes the weighted mean of the losses.
        metrics: `metrics(params)` gives numbers by name, which go into each record. Its time is not counted.
    """
    request = Request.from_python(out, resume, callback)
    recorded = request.recorded({"data": x})
    params = as_weights(params)
    if (known := surroundings().known) is not None:
        objective = objective_as_before(known, objective, params, as_instances(x, y))
        solver = solver_as_before(known, solver, params)
    execution = {
        "chunk": objective.bsize,
        "devices": objective.devices,
        "low_memory": objective.low_memory or None,
    }
    limits = {"steps": steps, "time_max": time_max, "memory": memory or surroundings().memory}
    given = keyword_flags(limits, solver=solver, keep=keep, **execution)
    # The objective holds the loss, which may be a function.
    config = configured(given, recorded and recorded.record["settings"] | {"loss": None})

    objective, training = _checked(objective, params, x, y, weights)
    if objective.C is None:
        C = config.learning.C or C_of(objective, training.y, length(training.x))
        objective = dataclasses.replace(objective, C=C)
    held_out = None
    if val is not None:
        with naming("val"):
            _, held_out = _checked(objective, params, *val)
    work = Workload.of(training.x, held_out and held_out.x, training.y)
    plan = planned(config, model_of(objective), params, work)
    task = _task(objective, params, training.x, training.y)
    loop = build_loop(plan, objective, task, (params, key), training, held_out, metrics=metrics)
    loop.evaluation.measured(params, {})  # A fault in them shows before the first step.
    problem = Problem(loop, _description(loop, key, training, held_out) if request.out else {})
    with opened(problem, request, recorded) as keeper:
        outcome = minimise(keeper)
        keeper.conclude(outcome)
    return outcome.fit()
