"""Training a classifier on a `Dataset` in one call."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from simplenn_jax.data.dataset import Dataset
from simplenn_jax.errors import InputError
from simplenn_jax.network.network import Network
from simplenn_jax.runs.job import Job, make_options, make_solver
from simplenn_jax.runs.loop import Callback, Observer, Record
from simplenn_jax.runs.model import Model, load_model
from simplenn_jax.runs.run import Run, recorded_config
from simplenn_jax.runs.tensorboard import TensorBoard
from simplenn_jax.solvers.solver import Solver


def make_job(
    data: Dataset, net: Any, solver: Any, val: Any, test: Any, init: Any, options: dict[str, Any]
) -> Job:
    for name, part in (("data", data), ("test", test), ("val", None if isinstance(val, float) else val)):
        if not isinstance(part, Dataset | None):
            raise InputError(
                f"{name} must come from load_dataset or Dataset(images, labels), not {type(part).__name__}"
            )
    init = init if isinstance(init, Model | None) else load_model(init)
    return Job(data, net, make_solver(solver), make_options(options), val, test, init)


def train(
    data: Dataset,
    net: Network | str | os.PathLike[str] | None = None,
    solver: Solver | str = "newton",
    *,
    val: Dataset | float | None = None,
    test: Dataset | None = None,
    init: Model | str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    callback: Callable[[Record], Any] | None = None,
    tensorboard: bool = False,
    **options: Any,
) -> Model:
    """Scale the images, train, and return the model; `model.result["status"]` says how it ended.

    Args:
        net: A `Network`, a preset's name or a network file. By default CNN_4layers, or that of `init`.
        val: Validation data, or a share of `data` to hold out. The best model on it is returned.
        test: By default the test part of `data`.
        init: A model, or its file, to start from.
        out: A run folder. Without one, nothing is written.
        resume: Go on from the checkpoint in `out`.
        callback: Gets each record of the history; returning True stops the run.
        tensorboard: Also write scalars under `out`.
        **options: `steps` (iterations or epochs), and the flags `loss`, `C`, `seed`, `time_max`,
            `float64`, `scale`, `flip`, `shift`, `chunk`, `devices`, `memory`, `low_memory` and `stream`.
    """
    folder = None if out is None else Path(out)
    observers: list[Observer] = [TensorBoard(folder)] if tensorboard else []
    observers += [Callback(callback)] if callback else []
    run = Run(make_job(data, net, solver, val, test, init, options), recorded_config(folder, resume))
    return run.execute(folder, resume, observers)
