"""Minimising an objective over plain arrays."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from jax import Array

from simplenn_jax.base.errors import InputError, naming
from simplenn_jax.base.mapped import blocks
from simplenn_jax.base.trees import PyTree, by_path, dtype_of
from simplenn_jax.config.options import for_json
from simplenn_jax.objective.objective import C_of, Objective, as_weights, checked
from simplenn_jax.runs.kept_run import KeptRun, recorded_config
from simplenn_jax.solvers.solver import Record, Solver
from simplenn_jax.store import files
from simplenn_jax.store.fingerprint import describe_arrays, fingerprint
from simplenn_jax.store.record import describe_loop, with_recorded_choices
from simplenn_jax.store.storage import pack, write_atomically
from simplenn_jax.training.build import Arrays, build_loop
from simplenn_jax.training.loop import Fit, Loop
from simplenn_jax.training.observers import Callback
from simplenn_jax.training.settings import keyword_settings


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


class _ArrayRun(KeptRun):
    def save_best(self, folder: Path) -> None:
        write_atomically(
            folder / files.PARAMS, pack("set of weights", by_path({"params": self.loop.logbook.best}), {})
        )


def _described(loop: Loop, key: Array, training: Arrays, val: Arrays | None) -> dict[str, Any]:
    """config.json. The objective and the key stand in for the settings of `train` that would make them."""
    objective, parts = loop.objective, {"data": training, "val": val, "test": None}
    data = {name: part and describe_arrays(*part) for name, part in parts.items()}
    problem = fingerprint(objective, loop.logbook.best, key, *training)
    config = describe_loop(loop, network=None, data=data, initial_sha256=None, problem=problem)
    own = {
        name: for_json(getattr(objective, name)) for name in ("C", "smoothing", "group", "mirror", "bfloat16")
    }
    own |= {"loss": "own" if callable(objective.loss) else objective.loss, "seed": None}
    return config | {
        "settings": config["settings"] | own | {"float64": dtype_of(loop.logbook.best).itemsize == 8}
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
    execution = {"chunk": objective.bsize, "devices": objective.devices, "low_memory": objective.low_memory}
    folder = None if out is None else Path(out)
    recorded, params = recorded_config(folder, resume), as_weights(params)
    keep = keep or (recorded["settings"]["keep"] if recorded else "last")
    limits = {"steps": steps, "time_max": time_max, "memory": memory}
    settings = keyword_settings(solver, {"keep": keep, **limits, **execution})
    objective, training = _checked(objective, params, x, y)
    if objective.C is None:
        C = float(recorded["settings"]["C"]) if recorded else C_of(objective, training[1], len(training[1]))
        objective = dataclasses.replace(objective, C=C)
    if val is not None:
        with naming("val"):
            _, val = _checked(objective, params, *val)
    loop = build_loop(
        with_recorded_choices(settings, recorded), objective, params, lambda: (params, key), training, val
    )
    observers = [Callback(callback)] if callback else []
    if folder is None:
        return loop.finish(loop.run(observers), observers)
    return _ArrayRun(loop, _described(loop, key, training, val), recorded).complete(folder, resume, observers)
