"""Training a network on images in one call."""

import os
from collections.abc import Callable
from typing import Any

from simplenn_jax.base.errors import InputError
from simplenn_jax.config.config import Flags, configured, keyword_flags
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.models.network.network import Network
from simplenn_jax.runs.request import Request
from simplenn_jax.runs.stages.finish import finish
from simplenn_jax.runs.stages.load import load
from simplenn_jax.runs.stages.minimise import minimise
from simplenn_jax.runs.stages.opening import opened
from simplenn_jax.runs.stages.resolve import resolve
from simplenn_jax.runs.stages.resume import resumed
from simplenn_jax.solvers.solver import Record, Solver
from simplenn_jax.trained.model import Model
from simplenn_jax.training.build import numerics_of

Place = str | os.PathLike[str]


def run_train(given: Flags, request: Request) -> Model:
    recorded = request.recorded(given)
    config, inputs = (
        resumed(given, recorded, request.read) if recorded else load(configured(given), request.read)
    )
    with numerics_of(config):
        problem = resolve(config, inputs)
        del inputs  # The devices have their own copy of the images.
        with opened(problem, request, recorded) as keeper:
            return finish(problem, minimise(keeper), keeper)


def check_has_data(data: Any, resume: bool) -> None:
    if data is None and not resume:
        raise InputError(
            "data is None; give a Dataset or a path, unless you resume a run that knows its files"
        )


def train(
    data: Dataset | Place | None = None,
    net: Network | Place | None = None,
    solver: Solver | str | None = None,
    *,
    val: Dataset | Place | float | None = None,
    test: Dataset | Place | None = None,
    init: Model | Place | None = None,
    out: Place | None = None,
    resume: bool = False,
    callback: Callable[[Record], Any] | None = None,
    tensorboard: bool = False,
    **options: Any,
) -> Model:
    """Scale the images, train, and return the model; `model.result["status"]` says how it ended.

    Args:
        net: A `Network`, a preset's name or a network file. By default CNN_4layers, or that of `init`.
        solver: By default "newton".
        val: Validation data, a share of `data` to hold out, or "none". By default that part of `data`.
        test: By default the test part of `data`.
        init: A model, or its file, to start from.
        out: A run folder. Without one, nothing is written.
        resume: Go on with the run in `out`. Whatever you leave out is as that run recorded it.
        callback: Gets each record of the history; returning True stops the run.
        tensorboard: Also write scalars under `out`.
        **options: `steps` (iterations or epochs), and any setting of `simplenn train` by its flag's name.
    """
    check_has_data(data, resume)
    given = keyword_flags(options, data=data, net=net, solver=solver, val=val, test=test, init=init)
    return run_train(given, Request.from_python(out, resume, callback, tensorboard))
