"""Running a sweep's trials, each in its own run folder."""

import concurrent.futures
import functools
import json
import os
import queue
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from simplenn_jax.base.errors import InputError, check_int, naming, notice
from simplenn_jax.config.options import for_json
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.data.load import load_dataset
from simplenn_jax.runs.job import Job, job_from_flags
from simplenn_jax.runs.kept_run import recorded_config
from simplenn_jax.runs.run import Run
from simplenn_jax.runs.sweeps.plan import expand
from simplenn_jax.runs.sweeps.summary import MEASURES, summarise, write_summary
from simplenn_jax.solvers.status import Status
from simplenn_jax.store import files
from simplenn_jax.store.networks import read_toml
from simplenn_jax.store.storage import write_json
from simplenn_jax.training.interrupts import Interrupts
from simplenn_jax.training.plan import free_budget
from simplenn_jax.training.settings import Settings

_UNFINISHED = (Status.INTERRUPTED, Status.FAILED, Status.OUT_OF_MEMORY)
# With fewer instances than this in a sum, a device mostly waits for the others.
_LEAST_SHARE = {"cpu": 16, "accelerator": 512}


def side_by_side(job: Job, devices: int, trials: int) -> int:
    """How many trials to run at once: as many as there are groups of devices that one trial keeps busy."""
    smallest_sum = job.settings.solver.sample_size(len(job.data))
    useful = smallest_sum // _LEAST_SHARE["cpu" if jax.default_backend() == "cpu" else "accelerator"]
    return max(1, min(devices // max(useful, 1), trials))


def _trial(
    flags: dict[str, Any], folder: Path, devices: tuple[Any, ...], load: Any, stop: threading.Event
) -> dict[str, Any]:
    """The result of one trial: found, resumed or run. A failure is its result."""
    try:
        result = files.read_if_there(folder, files.RESULT)
        if result is None or result["status"] in _UNFINISHED:
            recorded = recorded_config(folder, resume=True)
            job = job_from_flags(flags, load)
            count = recorded["settings"]["devices"] if recorded else job.settings.devices or len(devices)
            job = job.with_flags(devices=devices[:count] if count <= len(devices) else count)
            result = Run(job, recorded).execute(folder, recorded is not None, stop=stop).result
        return {key: result[key] for key in ("status", *MEASURES, "compile_seconds")} | {"error": None}
    except Exception as error:
        return {
            "status": str(Status.FAILED),
            **dict.fromkeys((*MEASURES, "compile_seconds")),
            "error": str(error),
        }


def _run_all(
    trials: list[dict[str, Any]], out: Path, workers: int, load: Callable[..., Dataset]
) -> list[dict[str, Any]]:
    size, groups = jax.device_count() // workers, queue.SimpleQueue()
    for worker in range(workers):
        groups.put(tuple(jax.devices()[worker * size : (worker + 1) * size]))
    share = {"memory": free_budget() // workers} if workers > 1 and jax.default_backend() == "cpu" else {}
    interrupts = Interrupts()

    def work(number: int) -> dict[str, Any]:
        if interrupts.event.is_set():
            raise KeyboardInterrupt
        name, devices = files.trial_name(number), groups.get()
        try:
            result = _trial(share | trials[number], out / name, devices, load, interrupts.event)
        finally:
            groups.put(devices)
        outcome = result["error"] or f"validation accuracy {result['val_accuracy']}"
        notice(f"trial {number + 1} of {len(trials)}: {result['status']}, {outcome}")
        return {"trial": name} | result

    if workers == 1:
        return [work(number) for number in range(len(trials))]
    with interrupts.caught(), concurrent.futures.ThreadPoolExecutor(workers) as pool:
        return list(pool.map(work, range(len(trials))))


def _record_plan(out: Path, trials: list[dict[str, Any]], workers: int) -> None:
    plan = json.loads(json.dumps([{name: for_json(value) for name, value in t.items()} for t in trials]))
    if (earlier := files.read_if_there(out, files.SWEEP)) and earlier["trials"] != plan[
        : len(earlier["trials"])
    ]:
        raise InputError(f"{out}: it holds a sweep with other trials; choose another --out")
    write_json(out / files.SWEEP, {"parallel": workers, "trials": plan})


def sweep(
    spec: str | os.PathLike[str] | Mapping[str, Any], out: str | os.PathLike[str]
) -> list[dict[str, Any]]:
    """Run the trials of a TOML file, or of a dict of that form, and return the rows of summary.csv.

    Called again with the same `out`, it goes on where it stopped.
    """
    out, load = Path(out), functools.lru_cache(maxsize=4)(load_dataset)
    with naming("the sweep" if isinstance(spec, Mapping) else spec):
        base, table = (Path(), spec) if isinstance(spec, Mapping) else (Path(spec).parent, read_toml(spec))
        trials, varied = expand(table, base)
        for flags in trials:
            Settings().with_flags(flags)
        check_int("parallel", table.get("parallel", 1), most=jax.device_count())
    if jax.process_count() > 1:
        raise InputError("a sweep runs on one host; give each host its own part of the grid")
    workers = table.get("parallel") or (files.read_if_there(out, files.SWEEP) or {}).get("parallel")
    if (
        workers is None
        and not {"data", "devices", "init", "net"} & set(varied)
        and "devices" not in trials[0]
    ):
        workers = side_by_side(job_from_flags(trials[0], load), jax.device_count(), len(trials))
    workers = min(workers or 1, jax.device_count())
    lock = files.claim(out, files.SWEEP)
    try:
        _record_plan(out, trials, workers)
        results = _run_all(trials, out, workers, load)
        named = [{name: flags[name] for name in varied} | {"seed": flags.get("seed", 0)} for flags in trials]
        rows = [{"trial": None} | flags | result for flags, result in zip(named, results, strict=True)]
        summary = summarise(rows, varied)
        write_summary(out, rows, summary, varied)
    finally:
        lock.release()
    return summary
