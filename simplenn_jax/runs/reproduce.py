"""Repeating a run from its folder."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from simplenn_jax.base.errors import InputError
from simplenn_jax.config.config import Flags, keyword_flags
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.runs.request import Request
from simplenn_jax.runs.stages.minimise import minimise
from simplenn_jax.runs.stages.opening import opened
from simplenn_jax.runs.stages.resolve import resolve
from simplenn_jax.runs.stages.resume import resumed
from simplenn_jax.solvers.solver import Record
from simplenn_jax.solvers.status import Status
from simplenn_jax.store import files, migrations
from simplenn_jax.store.record import changes_of_machine, changes_of_run, describe_run, recorded_run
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
    recorded, result = recorded_run(folder), files.read_if_there(folder, files.RESULT)
    if result is None or Status(result["status"]).is_unfinished:
        raise InputError(f"{folder}: the run has not finished; complete it with --resume first")
    # The clock never repeats, so a run that was stopped early goes to its recorded step.
    limit = {"step_max": result["steps"]} if result["status"] in (Status.TIME_LIMIT, Status.STOPPED) else {}
    config, inputs = resumed({**moved, **limit, "time_max": None}, recorded, any_data=True)
    history, differing = files.read_metrics(folder), []

    def differs(record: Record) -> bool:
        old = history[record["iteration"] - 1 :][:1]
        if not old or old[0]["params_crc32"] != record["params_crc32"]:
            differing.append(record["iteration"])
        return bool(differing)

    with numerics_of(config):
        problem = resolve(dataclasses.replace(config, times_horizon=False), inputs)
        del inputs  # The devices have their own copy of the images.
        with opened(problem, Request(watchers=[*watchers, Callback(differs)])) as keeper:
            logbook = minimise(keeper).last.logbook
    if len(logbook.history) < len(history):
        differing.append(len(logbook.history) + 1)
    identical = (
        not differing and params_sha256(problem.trained(logbook.best).params) == result["params_sha256"]
    )
    then = recorded.record | {"settings": migrations.settings(result["settings"], result["format_version"])}
    now = describe_run(problem.loop, problem.description)
    return Reproduction(
        identical, min(differing, default=None), changes_of_run(then, now) + changes_of_machine(then, now)
    )


def reproduce(
    run: str | os.PathLike[str],
    data: Dataset | None = None,
    val: Dataset | None = None,
    test: Dataset | None = None,
) -> Reproduction:
    """Train again as the folder `run` records, and compare. It stops at the first difference.

    Pass the data only if it did not come from `load_dataset`, or has moved. The folder is not changed.
    """
    return repeat(Path(run), keyword_flags({}, data=data, val=val, test=test))
