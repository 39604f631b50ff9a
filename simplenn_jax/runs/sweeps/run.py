"""Running a sweep's trials, each in its own run folder."""

import concurrent.futures
import dataclasses
import functools
import json
import os
import queue
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from simplenn_jax.base.errors import InputError, check_int, naming, notice
from simplenn_jax.config.config import Config
from simplenn_jax.config.options import for_json
from simplenn_jax.data.load import SAMPLE, load_dataset
from simplenn_jax.runs.request import Request
from simplenn_jax.runs.stages.load import load
from simplenn_jax.runs.stages.reading import Reader
from simplenn_jax.runs.sweeps.plan import expand
from simplenn_jax.runs.sweeps.summary import measures, summarise, write_summary
from simplenn_jax.runs.train import run_train
from simplenn_jax.solvers.status import Status
from simplenn_jax.store import files
from simplenn_jax.store.networks import read_toml
from simplenn_jax.store.storage import write_json
from simplenn_jax.tasks.task import Metric, task_named
from simplenn_jax.training.interrupts import Interrupts
from simplenn_jax.training.plan import free_budget

# With fewer instances than this in a sum, a device mostly waits for the others.
_LEAST_SHARE = {"cpu": 16, "accelerator": 512}


def side_by_side(config: Config, instances: int, devices: int, trials: int) -> int:
    """How many trials to run at once: as many as there are groups of devices that one trial keeps busy."""
    smallest_sum = config.solver.sample_size(instances)
    useful = smallest_sum // _LEAST_SHARE["cpu" if jax.default_backend() == "cpu" else "accelerator"]
    return max(1, min(devices // max(useful, 1), trials))


def _trial(flags: dict[str, Any], folder: Path, devices: tuple[Any, ...], request: Request) -> dict[str, Any]:
    """The result of one trial: found, resumed or run. A failure is its result."""
    try:
        result = files.read_if_there(folder, files.RESULT)
        if result is None or Status(result["status"]).is_unfinished:
            record = files.read_if_there(folder, files.CONFIG)
            count = record["settings"]["devices"] if record else flags.get("devices", len(devices))
            given = {"data": SAMPLE, **flags, "devices": devices[:count] if count <= len(devices) else count}
            result = run_train(given, dataclasses.replace(request, out=folder, resume=bool(record))).result
        return result
    except Exception as error:
        return {"status": str(Status.FAILED), "error": str(error)}


def _run_all(
    trials: list[dict[str, Any]], out: Path, workers: int, read: Reader, metric: Metric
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
            result = _trial(
                share | trials[number], out / name, devices, Request(stop=interrupts.event, read=read)
            )
        finally:
            groups.put(devices)
        outcome = result.get("error") or f"validation {metric.title} {result[f'val_{metric.name}']}"
        notice(f"trial {number + 1} of {len(trials)}: {result['status']}, {outcome}")
        return {"trial": name} | {
            key: result.get(key) for key in ("status", *measures(metric), "compile_seconds", "error")
        }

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
    out, read = Path(out), functools.lru_cache(maxsize=4)(load_dataset)
    with naming("the sweep" if isinstance(spec, Mapping) else spec):
        base, table = (Path(), spec) if isinstance(spec, Mapping) else (Path(spec).parent, read_toml(spec))
        trials, varied = expand(table, base)
        configs = [Config().with_flags(**flags) for flags in trials]
        if "task" in varied:
            raise InputError("the trials of different tasks cannot be ranked together")
        metric = task_named(configs[0].learning.task).metrics[0]
        check_int("parallel", table.get("parallel", 1), most=jax.device_count())
    if jax.process_count() > 1:
        raise InputError("a sweep runs on one host; give each host its own part of the grid")
    workers = table.get("parallel") or (files.read_if_there(out, files.SWEEP) or {}).get("parallel")
    if (
        workers is None
        and not {"data", "devices", "init", "net"} & set(varied)
        and "devices" not in trials[0]
    ):
        instances = len(load(configs[0], read)[1].train)
        workers = side_by_side(configs[0], instances, jax.device_count(), len(trials))
    workers = min(workers or 1, jax.device_count())
    lock = files.claim(out, files.SWEEP)
    try:
        _record_plan(out, trials, workers)
        results = _run_all(trials, out, workers, read, metric)
        named = [{name: flags[name] for name in varied} | {"seed": flags.get("seed", 0)} for flags in trials]
        rows = [{"trial": None} | flags | result for flags, result in zip(named, results, strict=True)]
        summary = summarise(rows, varied, metric)
        write_summary(out, rows, summary, varied, metric)
    finally:
        lock.release()
    return summary
