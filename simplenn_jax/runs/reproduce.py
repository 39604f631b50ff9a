"""Repeating a run from its folder."""

import dataclasses
import itertools
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from simplenn_jax.base.errors import InputError
from simplenn_jax.config.config import Flags, keyword_flags
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.runs.request import Request
from simplenn_jax.runs.stages.minimise import minimise
from simplenn_jax.runs.stages.opening import opened
from simplenn_jax.runs.stages.resolve import resolve
from simplenn_jax.runs.stages.resume import resumed
from simplenn_jax.runs.surroundings import Surroundings
from simplenn_jax.runs.sweeps.function import TrialFailed, TrialFunction
from simplenn_jax.solvers.solver import Record
from simplenn_jax.solvers.status import Status
from simplenn_jax.store import files, migrations
from simplenn_jax.store.record import (
    changes_of_environment,
    changes_of_machine,
    changes_of_run,
    describe_run,
    read_recorded,
    recorded_run,
)
from simplenn_jax.trained.model import params_sha256
from simplenn_jax.training.build import numerics_of
from simplenn_jax.training.watchers import Callback, Watcher


class Reproduction(NamedTuple):
    """Whether the weights are identical; if not, the first iteration that differs; and what changed."""

    identical: bool
    first_difference: int | None
    changes: list[str]


def repeat(folder: Path, moved: Flags, watchers: Sequence[Watcher] = ()) -> Reproduction:
    """`moved` gives the parts of the data that are not where the run found them."""
    if (folder / files.TRIAL).exists() and not (folder / files.MODEL).exists():
        raise InputError(f"{folder}: it is the trial of a function; name that with --function FILE.py:NAME")
    recorded, result = recorded_run(folder), files.read_if_there(folder, files.RESULT)
    if result is None or Status(result["status"]).is_unfinished:
        raise InputError(f"{folder}: the run has not finished; complete it with --resume first")
    config, inputs = resumed({**moved, "time_max": None}, recorded, any_data=True)
    history, differing = files.read_metrics(folder), []

    def differs(record: Record) -> bool:
        old = history[record["iteration"] - 1 :][:1]
        if not old or old[0]["params_crc32"] != record["params_crc32"]:
            differing.append(record["iteration"])
        return bool(differing)

    with numerics_of(config):
        problem = resolve(dataclasses.replace(config, times_horizon=False), inputs)
        del inputs  # The devices have their own copy of the images.
        with opened(problem, Request(watchers=[*watchers, Callback(differs)], repeats=folder)) as keeper:
            logbook = minimise(keeper).last.logbook
    if len(logbook.history) < len(history):
        differing.append(len(logbook.history) + 1)
    identical = (
        not differing and params_sha256(problem.trained(logbook.best).params) == result["params_sha256"]
    )
    then = recorded.record | {"settings": migrations.settings(result["settings"], result["format_version"])}
    now = describe_run(keeper.loop, problem.description)
    return Reproduction(
        identical, min(differing, default=None), changes_of_run(then, now) + changes_of_machine(then, now)
    )


def _first_difference(old: Path, new: Path) -> int | None:
    if not (old / files.METRICS).exists() or not (new / files.METRICS).exists():
        return None
    digests = ([record["params_crc32"] for record in files.read_metrics(folder)] for folder in (old, new))
    pairs = enumerate(itertools.zip_longest(*digests), 1)
    return next((iteration for iteration, (before, now) in pairs if before != now), None)


def repeat_function(folder: Path, moved: Flags, given: Callable[..., Any]) -> Reproduction:
    if moved:
        raise InputError("a function finds its own data, so give no data, val or test beside it")
    function, recorded = TrialFunction(given), read_recorded(folder)
    then = files.read_if_there(folder, files.TRIAL)
    if then is None:  # A run of `fit` outside a sweep.
        result = files.read_if_there(folder, files.RESULT)
        if recorded is None or result is None or Status(result["status"]).is_unfinished:
            raise InputError(f"{folder}: it holds no finished trial or run")
        then = (
            recorded.record
            | result
            | {"settings": {}, "device_count": recorded.record["settings"]["devices"]}
        )
    changes = function.changes_since(then["function"]) if "function" in then else []
    with tempfile.TemporaryDirectory() as name:
        again, devices = Path(name, folder.name), tuple(jax.devices()[: then["device_count"]])
        try:
            now = function.run(then["settings"], again, devices, Surroundings(repeats=(again, folder)))
        except TrialFailed as error:
            raise InputError("; ".join([f"the function raised {error}", *changes])) from error.__cause__
        first, repeated = _first_difference(folder, again), read_recorded(again)
    if recorded and repeated:
        changes += changes_of_run(recorded.record, repeated.record) + changes_of_machine(
            recorded.record, repeated.record
        )
    else:
        changes += changes_of_environment(then, now)
        if then["device_count"] != now["device_count"]:
            changes.append(
                f"the number of devices was {then['device_count']}, and is now {now['device_count']}"
            )
        if then["status"] == Status.TIME_LIMIT:
            changes.append("a clock ended the run; pass `out` on to it, so that its steps are recorded")
    compared = "params_sha256" if then["params_sha256"] else "numbers"
    return Reproduction(first is None and then[compared] == now[compared], first, changes)


def reproduce(
    run: str | os.PathLike[str],
    data: Dataset | None = None,
    val: Dataset | None = None,
    test: Dataset | None = None,
    *,
    function: Callable[..., Any] | None = None,
) -> Reproduction:
    """Train again as the folder `run` records, and compare. It stops at the first difference.

    Pass the data only if it did not come from `load_dataset`, or has moved. The folder is not changed.

    Args:
        function: The one that made the folder. It runs to its end, with the trial's settings and a new `out`.
    """
    moved = keyword_flags({}, data=data, val=val, test=test)
    return repeat(Path(run), moved) if function is None else repeat_function(Path(run), moved, function)
