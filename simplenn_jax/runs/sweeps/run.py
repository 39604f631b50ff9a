"""Running a sweep's trials, each in its own folder."""

import concurrent.futures
import contextlib
import json
import os
import queue
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from simplenn_jax.base.errors import InputError, check_choice, check_int, naming, notice, warn
from simplenn_jax.runs.surroundings import Surroundings
from simplenn_jax.runs.sweeps.plan import Settings
from simplenn_jax.runs.sweeps.studies import FunctionStudy, Result, Study, TrainStudy
from simplenn_jax.runs.sweeps.summary import Summary, has_failed, ranking_for, summarise, write_summary
from simplenn_jax.store import files
from simplenn_jax.store.networks import read_toml
from simplenn_jax.store.storage import write_json
from simplenn_jax.training.interrupts import Interrupts
from simplenn_jax.training.plan import free_budget

Spec = str | os.PathLike[str] | Mapping[str, Any]


def _numbered(study: Study, earlier: list[Settings], out: Path) -> tuple[list[Settings], list[int]]:
    """The folder's trials, with the `earlier` ones in their places; and the numbers of the distinct ones."""

    def identity(trial: Settings) -> str:
        return json.dumps(study.essence(trial), sort_keys=True)

    wanted = {identity(trial): trial for trial in study.trials}
    numbers: dict[str, int] = {}
    for number, trial in enumerate(earlier):
        numbers.setdefault(identity(trial), number)
    if numbers.keys() - wanted.keys():
        raise InputError(f"{out}: it holds a sweep with other trials; choose another --out")
    trials = [*earlier, *(trial for name, trial in wanted.items() if name not in numbers)]
    return trials, [*numbers.values(), *range(len(earlier), len(trials))]


def _run_all(
    study: Study, trials: dict[Path, Settings], workers: int, judge: Callable[[Result], str]
) -> list[Result]:
    size, groups = jax.device_count() // workers, queue.SimpleQueue()
    for worker in range(workers):
        groups.put(tuple(jax.devices()[worker * size : (worker + 1) * size]))
    memory = free_budget() // workers if workers > 1 and jax.default_backend() == "cpu" else None
    interrupts = Interrupts()
    around = Surroundings(interrupts.event, memory, known={})

    def work(number: int, folder: Path) -> Result:
        if interrupts.event.is_set():
            raise KeyboardInterrupt
        devices = groups.get()
        try:
            result = study.run(trials[folder], folder, devices, around)
        finally:
            groups.put(devices)
        with naming(folder):
            notice(f"trial {number + 1} of {len(trials)}: {result['status']}, {judge(result)}")
        return result

    if workers == 1:
        return [work(*pair) for pair in enumerate(trials)]
    with interrupts.caught(), concurrent.futures.ThreadPoolExecutor(workers) as pool:
        return list(pool.map(work, range(len(trials)), trials))


def run_sweep(spec: Spec, out: Path, function: Callable[..., Any] | None) -> Summary:
    with naming("the sweep" if isinstance(spec, Mapping) else spec):
        base, table = (Path(), spec) if isinstance(spec, Mapping) else (Path(spec).parent, read_toml(spec))
        study = TrainStudy(table, base) if function is None else FunctionStudy(table, function)
        check_int("parallel", table.get("parallel", 1), most=jax.device_count())
        check_choice("best", table.get("best"), ("max", "min", None))
        if "rank_by" in table:
            ranking_for(table, [table["rank_by"]])
    if jax.process_count() > 1:
        raise InputError("a sweep runs on one host; give each host its own part of the grid")
    earlier = files.read_if_there(out, files.SWEEP) or {}
    if earlier and earlier.get("has_function", False) != (function is not None):
        raise InputError(
            f"{out}: it holds a sweep {'of train' if function else 'of a function; give --function'}"
        )
    workers = min(table.get("parallel") or earlier.get("parallel") or study.workers(), jax.device_count())

    def judge(result: Result) -> str:
        if has_failed(result):
            return result.get("error") or "so it is not ranked"
        name = ranking_for(table, result["numbers"]).name
        return f"{name} {result['numbers'][name]}"

    with contextlib.ExitStack() as stack:
        stack.callback(files.claim(out, files.SWEEP).release)
        everything, numbers = _numbered(
            study, (files.read_if_there(out, files.SWEEP) or {}).get("trials", []), out
        )
        plan = {"parallel": workers, "has_function": function is not None, "trials": everything}
        write_json(out / files.SWEEP, plan)
        trials = {out / files.trial_name(number): everything[number] for number in numbers}
        results = _run_all(study, trials, workers, judge)
        settings = {folder.name: study.shown(study.essence(trial)) for folder, trial in trials.items()}
        summary = summarise(settings, results, study.varied, table)
        write_summary(out, summary)
        write_json(out / files.SWEEP, plan | {"rank_by": summary.ranking.name, "ranked": summary.folders})
    if errors := [result["error"] for result in results if result.get("error") and function]:
        if len(errors) == len(results):
            raise InputError(f"the function raised in every trial, first {errors[0]}")
        warn(f"the function raised in {len(errors)} of {len(results)} trials, first {errors[0]}")
    return summary


def sweep(
    spec: Spec, out: str | os.PathLike[str], *, function: Callable[..., Any] | None = None
) -> list[dict[str, Any]]:
    """Run the trials of a TOML file, or of a dict of that form, and return the rows of summary.csv.

    Called again with the same `out`, it goes on where it stopped.

    Args:
        function: It runs each trial in place of `train`. It gets the trial's settings as keywords, with
            `seed` and the trial's folder `out`, and gives a `Fit`, a `Model` or a dict of numbers.
    """
    return run_sweep(spec, Path(out), function).rows
