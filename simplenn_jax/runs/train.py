"""Training a classifier on a `Dataset` in one call."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from simplenn_jax.data.dataset import Dataset
from simplenn_jax.models.network.network import Network
from simplenn_jax.runs.job import make_job
from simplenn_jax.runs.kept_run import recorded_config
from simplenn_jax.runs.run import Run
from simplenn_jax.solvers.solver import Record, Solver
from simplenn_jax.store.tensorboard import TensorBoard
from simplenn_jax.trained.model import Model
from simplenn_jax.training.observers import Callback, Observer
from simplenn_jax.training.settings import keyword_settings


def observers_for(
    folder: Path | None, callback: Callable[[Record], Any] | None, tensorboard: bool
) -> list[Observer]:
    return [*([TensorBoard(folder)] if tensorboard else []), *([Callback(callback)] if callback else [])]


def train(
    data: Dataset,
    net: Network | str | os.PathLike[str] | None = None,
    solver: Solver | str = "newton",
    *,
    val: Dataset | float | str | None = None,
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
        val: Validation data, a share of `data` to hold out, or "none". By default the validation part of
            `data`. The best model on it is returned.
        test: By default the test part of `data`.
        init: A model, or its file, to start from.
        out: A run folder. Without one, nothing is written.
        resume: Go on from the checkpoint in `out`.
        callback: Gets each record of the history; returning True stops the run.
        tensorboard: Also write scalars under `out`.
        **options: `steps` (iterations or epochs), and any setting of `simplenn train` by its flag's name.
    """
    folder = None if out is None else Path(out)
    job = make_job(data, net, keyword_settings(solver, options), val, test, init)
    return Run(job, recorded_config(folder, resume)).execute(
        folder, resume, observers_for(folder, callback, tensorboard)
    )
