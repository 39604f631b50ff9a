"""Repeating a run from its folder."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from simplenn_jax.base.errors import InputError
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.runs.job import recorded_job
from simplenn_jax.runs.run import Run
from simplenn_jax.solvers.solver import Record
from simplenn_jax.store import files
from simplenn_jax.store.record import changes_of_machine, changes_of_run, read_record
from simplenn_jax.training.observers import Callback, Observer


class Reproduction(NamedTuple):
    """Whether the weights are identical; if not, the first iteration that differs; and what changed."""

    identical: bool
    first_difference: int | None
    changes: list[str]


def repeat(
    folder: Path, flags: dict[str, str], observers: Sequence[Observer], **given: Dataset | None
) -> Reproduction:
    config, result = (read_record(folder, name) for name in (files.CONFIG, files.RESULT))
    if config is None:
        raise InputError(f"{folder}: it has no {files.CONFIG}, so it is not a run folder")
    if result is None or result["status"] in ("interrupted", "failed", "out_of_memory"):
        raise InputError(f"{folder}: the run has not finished; complete it with --resume first")
    history = files.read_metrics(folder)
    run = Run(recorded_job(folder, config, flags, **given).with_flags(time_max=None, calibrate=False), config)
    # The clock never repeats, so a run that was stopped early goes to its recorded step.
    early = result["status"] in ("time_limit", "stopped")
    differing: list[int] = []

    def differs(record: Record) -> bool:
        old = history[record["iteration"] - 1 :][:1]
        if not old or old[0]["params_crc32"] != record["params_crc32"]:
            differing.append(record["iteration"])
        return bool(differing)

    model = run.execute(
        observers=[*observers, Callback(differs)], last_step=result["steps"] if early else math.inf
    )
    if len(model.history) < len(history):
        differing.append(len(model.history) + 1)
    identical = not differing and model.result["params_sha256"] == result["params_sha256"]
    changes = changes_of_run(config | {"settings": result["settings"]}, run.config)
    changes += changes_of_machine(config, run.config)
    return Reproduction(identical, min(differing, default=None), changes)


def reproduce(
    run: str | os.PathLike[str],
    data: Dataset | None = None,
    val: Dataset | None = None,
    test: Dataset | None = None,
) -> Reproduction:
    """Train again as the folder `run` records, and compare. It stops at the first difference.

    Pass the data only if it did not come from `load_dataset`, or has moved. The folder is not changed.
    """
    return repeat(Path(run), {}, (), data=data, val=val, test=test)
