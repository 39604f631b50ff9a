"""What a sweep's trials are: runs of `train`, or calls of a user's function."""

import abc
import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from simplenn_jax.base.errors import InputError, check_choice, naming, notice, warn
from simplenn_jax.config.config import Config, known_flags, unused_flags
from simplenn_jax.config.options import for_json, read_flags
from simplenn_jax.data.kinds import CLASSIFICATION
from simplenn_jax.data.load import SAMPLE, load_dataset
from simplenn_jax.runs.request import Request
from simplenn_jax.runs.stages.load import load
from simplenn_jax.runs.surroundings import Surroundings
from simplenn_jax.runs.sweeps.function import TrialFailed, TrialFunction, decoded, encoded
from simplenn_jax.runs.sweeps.plan import Settings, expand
from simplenn_jax.runs.train import run_train
from simplenn_jax.solvers.status import Status
from simplenn_jax.store import files
from simplenn_jax.tasks.task import Task, task_named

_PATHS = ("data", "val", "test", "net", "init", "pretrained", "table")
# With fewer instances than this in a sum, a device mostly waits for the others.
_LEAST_SHARE = {"cpu": 16, "accelerator": 512}
# The further columns of trials.csv and summary.csv.
_COLUMNS = ("trial", "folder", "status", "compile_seconds", "error", "rank", "seeds", "failed", "out")

# "status", and perhaps "numbers", "compile_seconds" and "error".
Result = dict[str, Any]


def side_by_side(config: Config, instances: int, devices: int, trials: int) -> int:
    """How many trials to run at once: as many as there are groups of devices that one trial keeps busy."""
    smallest_sum = config.solver.sample_size(instances)
    useful = smallest_sum // _LEAST_SHARE["cpu" if jax.default_backend() == "cpu" else "accelerator"]
    return max(1, min(devices // max(useful, 1), trials))


class Study(abc.ABC):
    trials: list[Settings]  # As JSON.
    varied: list[str]

    def essence(self, trial: Settings) -> Settings:
        """Trials that agree in it are one trial."""
        return trial

    def shown(self, trial: Settings) -> Settings:
        """As the tables have it."""
        return decoded(trial)

    def workers(self) -> int:
        """How many trials run at once, unless the sweep says."""
        return 1

    @abc.abstractmethod
    def run(self, trial: Settings, folder: Path, devices: tuple[Any, ...], around: Surroundings) -> Result:
        """Found, resumed or run. A failure is its result."""


class TrainStudy(Study):
    def __init__(self, spec: Mapping[str, Any], base: Path) -> None:
        """Paths may be relative to `base`."""
        known, self._read = known_flags(), functools.lru_cache(maxsize=4)(load_dataset)
        for key in known.keys() & spec.keys():
            raise InputError(f"{key} must be under [train], [grid] or [random]")
        trials, self.varied = expand(spec, lambda name, _: name in known and known[name].kind is int)
        if "task" in self.varied:
            raise InputError("the trials of different tasks cannot be ranked together")
        if any("val" not in trial for trial in trials):
            notice("trials are ranked on validation data, so a tenth of the data is held out (val = 0.1)")
        trials = [read_flags({"val": 0.1, "split_seed": 0} | trial, known) for trial in trials]
        for trial, name in itertools.product(trials, _PATHS):
            if name in trial and (base / trial[name]).exists():
                trial[name] = str((base / trial[name]).resolve())
        self._first = Config().with_flags(**trials[0])
        self.trials = [
            self._used({name: for_json(value) for name, value in trial.items()}) for trial in trials
        ]
        metric = self._task().metrics[0].name
        self._measures = f"val_{metric}", f"test_{metric}", "f", "seconds"
        if "rank_by" in spec:
            check_choice("rank_by", spec["rank_by"], (f"val_{metric}", "f", "seconds"))

    def _task(self) -> type[Task]:
        """If the data cannot be read, each trial will record why."""
        with contextlib.suppress(InputError):
            return type(load(self._first, self._read)[1].task)
        return task_named(self._first.learning.task or CLASSIFICATION)

    def _used(self, trial: Settings) -> Settings:
        unused = unused_flags(Config().with_flags(**self.shown(trial)), trial)
        return {name: value for name, value in trial.items() if name not in unused}

    def essence(self, trial: Settings) -> Settings:
        """A sweep that was begun with a split for each seed goes on with those trials."""
        return {"split_seed": 0} | self._used(trial)

    def shown(self, trial: Settings) -> Settings:
        return read_flags(trial, known_flags())

    def workers(self) -> int:
        if {"data", "devices", "init", "net"} & set(self.varied) or "devices" in self.trials[0]:
            return 1
        instances = len(load(self._first, self._read)[1].train)
        return side_by_side(self._first, instances, jax.device_count(), len(self.trials))

    def run(self, trial: Settings, folder: Path, devices: tuple[Any, ...], around: Surroundings) -> Result:
        try:
            result = files.read_if_there(folder, files.RESULT)
            if result is None or Status(result["status"]).is_unfinished:
                record = files.read_if_there(folder, files.CONFIG)
                count = record["settings"]["devices"] if record else trial.get("devices", len(devices))
                given = {
                    "data": SAMPLE,
                    **({"memory": around.memory} if around.memory else {}),
                    **self.shown(trial),
                }
                given["devices"] = devices[:count] if count <= len(devices) else count
                result = run_train(
                    given, Request(folder, bool(record), stop=around.stop, read=self._read)
                ).result
        except Exception as error:
            return {
                "status": str(Status.FAILED),
                "numbers": dict.fromkeys(self._measures),
                "error": str(error),
            }
        return result | {"numbers": {name: result.get(name) for name in self._measures}}


class FunctionStudy(Study):
    """Its trials run one at a time by default, because a user's function may share state between calls."""

    def __init__(self, spec: Mapping[str, Any], function: Callable[..., Any]) -> None:
        self._function = TrialFunction(function)
        trials, self.varied = expand(spec, lambda _, bounds: all(type(b) is int and b >= 1 for b in bounds))
        self.trials = [encoded(trial) for trial in trials]
        for trial in self.trials:
            for name in trial.keys() & _COLUMNS:
                raise InputError(f"a setting cannot be named {name}, which the sweep uses itself")
            self._function.arguments(trial, Path())

    def run(self, trial: Settings, folder: Path, devices: tuple[Any, ...], around: Surroundings) -> Result:
        record = files.read_if_there(folder, files.TRIAL)
        with naming(folder):
            if record:
                for change in self._function.changes_since(record["function"]):
                    warn(
                        f"{change} since some trials finished; they are kept, "
                        "so choose another --out to redo them"
                    )
            else:
                try:
                    record = self._function.run(trial, folder, devices, around)
                except TrialFailed as error:
                    return {"status": str(Status.FAILED), "numbers": {}, "error": str(error)}
            for name in record["numbers"].keys() & {*_COLUMNS, *self.varied, "seed"}:
                raise InputError(
                    f"the function gave a number named {name}, like a setting or a column; rename it"
                )
        return record
