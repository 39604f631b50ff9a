"""A good model in a given time, with every open choice made by rule."""

import dataclasses
from collections.abc import Callable
from typing import Any

from simplenn_jax.base.errors import notice
from simplenn_jax.base.waiting import waited_seconds
from simplenn_jax.config.command import train_command
from simplenn_jax.config.config import Config, Flags, keyword_flags
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.models.network.network import Network
from simplenn_jax.recipes import choosing
from simplenn_jax.recipes.speed import correct_speed, machine_speed
from simplenn_jax.runs.request import Request
from simplenn_jax.runs.stages.finish import finish
from simplenn_jax.runs.stages.load import load
from simplenn_jax.runs.stages.minimise import minimise
from simplenn_jax.runs.stages.opening import opened
from simplenn_jax.runs.stages.resolve import resolve
from simplenn_jax.runs.train import Place, check_has_data, run_train
from simplenn_jax.solvers.solver import Record
from simplenn_jax.solvers.status import Status
from simplenn_jax.tasks.estimate import in_words
from simplenn_jax.trained.model import Model
from simplenn_jax.training.build import numerics_of
from simplenn_jax.training.verdict import Outcome


def run_auto(given: Flags, request: Request) -> Model:
    if request.recorded(given):
        return run_train(given, request)  # Its choices have been made.
    speed = machine_speed()
    config = Config().with_flags(**{"solver": "fast-newton", **given})
    with numerics_of(config):
        sized, inputs = load(config, request.read, choosing.sizing(given, speed), choosing.holding_out(given))
        if smaller := choosing.true_size(given, inputs, speed):
            sized, inputs = load(sized.with_flags(resize=smaller), request.read)

        began = waited_seconds()
        config = choosing.chosen(given, sized, inputs, speed)
        if config.sources.val != sized.sources.val:
            _, inputs = load(config, request.read)
        problem = resolve(config, inputs)
        del inputs  # The devices have their own copy of the images.
        problem = problem._replace(loop=dataclasses.replace(problem.loop, seconds=waited_seconds() - began))

        with opened(problem, request) as keeper:
            outcome = minimise(keeper)
            model = finish(problem, outcome, keeper)
    correct_speed()
    notice(f"the same run: {train_command(_repeating(outcome))}")
    return model


def _repeating(outcome: Outcome) -> Config:
    """A clock does not repeat, so limits of epochs and steps take its place."""
    loop, last = outcome.loop, outcome.last
    if loop.config.transfer.exact_head:
        return loop.config.with_flags(time_max=None)
    was_cut_short = last.status in (Status.TIME_LIMIT, Status.STOPPED)
    return loop.config.with_flags(
        time_max=None,
        steps=min(loop.config.limit, last.iteration + 1),
        step_max=last.steps if was_cut_short else loop.config.limits.step_max,
        devices=loop.data.execution.mesh.size,
    )


def auto(
    data: Dataset | Place | None = None,
    time_max: float | None = None,
    *,
    net: Network | Place | None = None,
    val: Dataset | Place | float | None = None,
    test: Dataset | Place | None = None,
    init: Model | Place | None = None,
    out: Place | None = None,
    resume: bool = False,
    callback: Callable[[Record], Any] | None = None,
    tensorboard: bool = False,
    **options: Any,
) -> Model:
    """The best model that a wait of `time_max` seconds gives, by default 60. It takes `train`'s arguments.

    Whatever is not given is chosen by rule, and logged as a notice; `model.result["settings"]` has it all.
    `model.result["estimate"]` tells how well the model will do on new images.
    """
    check_has_data(data, resume)
    flags = keyword_flags(options, data=data, time_max=time_max, net=net, val=val, test=test, init=init)
    given = {name: value for name, value in flags.items() if value is not None}
    model = run_auto(given, Request.from_python(out, resume, callback, tensorboard))
    if estimate := model.result.get("estimate"):
        notice(in_words(estimate, model.meaning.metrics[0]))
    return model
