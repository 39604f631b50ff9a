"""Starting a run on the rules' choices, and fitting its horizon to the time that is left."""

import dataclasses
import functools
import math
import os
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from simplenn_jax.base.errors import notice
from simplenn_jax.config.options import flags_declared
from simplenn_jax.data.dataset import Dataset, required_labels
from simplenn_jax.data.labels import classes_of
from simplenn_jax.data.resizing import small_size
from simplenn_jax.models.network.description import build
from simplenn_jax.models.network.network import Network
from simplenn_jax.recipes.finetuning import finetuning_rules, size_within, true_size
from simplenn_jax.recipes.rules import Choice, budget_gflop, choices, most_steps, training_rules
from simplenn_jax.recipes.speed import machine_speed
from simplenn_jax.runs.inputs import INPUTS
from simplenn_jax.runs.job import Job, Sizing, job_from_flags, make_job, recorded_settings
from simplenn_jax.runs.kept_run import recorded_config
from simplenn_jax.runs.run import Run
from simplenn_jax.runs.start import labels_and_network, training_part
from simplenn_jax.runs.train import observers_for
from simplenn_jax.solvers.fast_newton import FLAT_SHARE
from simplenn_jax.solvers.solver import Record, as_solver
from simplenn_jax.trained.model import Model
from simplenn_jax.training.hosts import from_leader
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.observers import Observer
from simplenn_jax.training.settings import Settings, keyword_flags

_TIMED_SHARES, _SAFETY, _NO_LIMIT = (0, 0.05, 0.2, 0.5), 0.99, 10**6
_HEAD_SECONDS = 2


def spelt(flag: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no_{flag}"]
    return [f"--{flag}", *map(str, value if isinstance(value, tuple) else [value])]


def train_command(flags: Mapping[str, Any]) -> str:
    """The command for these flags. What came from Python, and has no spelling, is left to the reader."""
    plain = {flag: value for flag, value in flags.items() if isinstance(value, str | int | float | tuple)}
    words = [
        word
        for flag, value in plain.items()
        if flag != "data" and value is not False
        for word in spelt(flag, value)
    ]
    return shlex.join(["simplenn", "train", str(plain.get("data", "DATA")), *words])


def size_rule(given: Mapping[str, Any]) -> Sizing:
    """For a pretrained model, or for a network that starts from nothing."""
    return lambda init: (
        functools.partial(size_within, init.net, budget_gflop(given, machine_speed())) if init else small_size
    )


def auto_job(flags: Mapping[str, Any]) -> Job:
    """Images that prove to be enlarged are read again, so that the recorded size repeats the run."""
    started = {"solver": "fast-newton"} | dict(flags)
    job = job_from_flags(started, sizing=size_rule(flags))
    own = true_size(job, flags)
    size = own and size_rule(flags)(job.init)([own] * len(job.data))
    return job_from_flags(started | {"resize": size}) if size and size != job.data.dim[:2] else job


def _advice(job: Job, classes: int) -> Iterator[str]:
    counts = np.unique(required_labels(job.data), return_counts=True)[1]
    photos = job.data.dim[2] == 3 and min(job.data.dim[:2]) >= 32
    if photos and job.init is None and len(job.data) < 500 * classes:
        yield "on so few photos, a pretrained network is usually better: --pretrained timm/resnet18.a1_in1k"
    if counts.max() > 3 * counts.min() and not job.settings.balance:
        yield f"classes have {counts.min()} to {counts.max()} images; if rare ones matter as much: --balance"


class AutoRun(Run):
    """`given` are the user's flags, which `job` already holds. `tell` gets each choice with its reason."""

    def __init__(self, job: Job, given: Mapping[str, Any], tell: Callable[[str], None] = notice) -> None:
        speed, began = machine_speed(), time.perf_counter()
        self._tell, self._flags = tell, {name: value for name, value in given.items() if name != "steps"}
        if job.settings.pretrained and not job.settings.resize:
            size = (job.data.source or {}).get("resize") or size_rule(given)(job.init)(
                [true_size(job, given) or job.data.dim[:2]] * len(job.data)
            )
            job = job.with_flags(resize=size)
        if job.settings.resize and "resize" not in given:
            self._say(Choice("resize", job.settings.resize, "it suits the images, the network and the time"))
        classes = len(classes_of(required_labels(job.data)))
        if job.settings.pretrained:
            rules = functools.partial(finetuning_rules, job, classes)
        else:
            net = labels_and_network(job)[1] if job.net is not None or job.init else None
            rules = functools.partial(training_rules, training_part(job), classes, net)
        for choice in choices(given, speed, rules):
            self._say(choice)
        del rules
        for advice in _advice(job, classes):
            tell(advice)
        limit = {"steps": given["steps"]} if "steps" in given else {}
        settings = Settings().with_flags(self._flags | limit)
        if settings.given_limit is None:
            settings = settings.with_flags({"steps": _NO_LIMIT})
        self._timed = (
            "horizon" in flags_declared(type(settings.solver)) and settings.flags()["horizon"] is None
        )
        if self._timed:  # Any horizon compiles alike.
            settings = settings.with_flags({"horizon": 1})
        self._choosing_seconds = time.perf_counter() - began - job.features.wall_seconds
        super().__init__(dataclasses.replace(job, net=job.net or self._flags.get("net"), settings=settings))

    def _say(self, choice: Choice) -> None:
        self._flags[choice.flag] = choice.value
        self._tell(f"{' '.join(spelt(choice.flag, choice.value)):24} {choice.reason}")

    def settle(self, observers: Sequence[Observer]) -> None:
        self.loop.charge(self._choosing_seconds + self.fitting_seconds)
        if (
            self.loop.logbook.seconds + _HEAD_SECONDS > (self.loop.settings.time_max or math.inf)
            and self.loop.settings.pretrained
        ):
            budget = round(self.loop.logbook.seconds + _HEAD_SECONDS, 1)
            self._say(
                Choice(
                    "time_max", budget, "the frozen layers took all of the time, and the head needs a moment"
                )
            )
            self.loop.change_option("time_max", budget)
        if self._timed:
            self._say(_timed_horizon(self.loop, observers))
        final = self.loop.settings.flags()
        # The horizon ends the run at the same step on any machine, so the command needs no time limit.
        own = self.loop.solver.own_limit(self.loop.data.total)
        limits = {
            name: math.ceil(min(final[name], own)) for name in ("epoch_max", "iter_max") if name in final
        }
        flags = self._flags | limits | ({"time_max": None} if final.get("horizon") else {})
        self._tell(
            f"the same run: {train_command({n: v for n, v in flags.items() if n in final or n in INPUTS})}"
        )


def _timed_horizon(loop: Loop, observers: Sequence[Observer]) -> Choice:
    """Take the run's first steps, which are the same for any horizon that is long enough, and time them."""
    total, batch = loop.data.total, loop.solver.sample_size(loop.data.total)
    per_epoch, budget = math.ceil(total / batch), loop.settings.time_max or math.inf
    most = max(1, min(most_steps(total, batch), loop.settings.limit * per_epoch, 2**24))
    loop.change_option("horizon", most)
    loop.run(observers, last_step=1)  # It also fills the caches, so it is not timed.
    horizon, pace = most, 0.0
    for share in _TIMED_SHARES:  # A shared machine's speed drifts, so the last choice is made late.
        seconds, steps = loop.logbook.seconds, loop.steps
        loop.run(observers, last_step=max(int(share * horizon), min(3, 1 + int(FLAT_SHARE * most))))
        if loop.steps > steps:
            pace = (loop.logbook.seconds - seconds) / (loop.steps - steps)
            # Until an epoch has ended, its statistics are not in the time. They cost less than four steps.
            pace *= 1 if loop.iteration else 1 + 3 / max(per_epoch, 16)
        room = (_SAFETY * budget - loop.logbook.seconds) / pace if pace else most
        horizon = from_leader(lambda room=room: int(min(loop.steps + room, most)))
    horizon = max(horizon, min(math.ceil(loop.steps / FLAT_SHARE), most), 1)
    loop.change_option("horizon", horizon)
    epochs = f"{horizon / per_epoch:.3g} epochs"
    return Choice(
        "horizon",
        horizon,
        f"{epochs}; "
        + ("more would not help" if horizon == most_steps(total, batch) else "as many as the limits allow"),
    )


def auto(
    data: Dataset,
    time_max: float | None = 60,
    *,
    net: Network | str | os.PathLike[str] | None = None,
    val: Dataset | float | str | None = None,
    test: Dataset | None = None,
    init: Model | str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    callback: Callable[[Record], Any] | None = None,
    tensorboard: bool = False,
    **options: Any,
) -> Model:
    """The best model that `time_max` seconds of training give. It takes the arguments of `train`.

    Whatever is not given is chosen by rule, and logged as a notice; `model.result["settings"]` has it all.
    """
    folder, given = None if out is None else Path(out), keyword_flags(options | {"time_max": time_max})
    given = {name: value for name, value in given.items() if value is not None}
    if recorded := recorded_config(folder, resume):
        settings = recorded_settings(recorded).with_flags(given)
        run = Run(
            make_job(
                data,
                net or (None if settings.pretrained else build(recorded["network"])),
                settings,
                val,
                test,
                init,
            ),
            recorded,
        )
    else:
        solver = as_solver(given.get("solver", "fast-newton"))
        named = {"net": net} if isinstance(net, str) else {}
        run = AutoRun(make_job(data, net, Settings(solver).with_flags(given), val, test, init), given | named)
    return run.execute(folder, resume, observers_for(folder, callback, tensorboard))
