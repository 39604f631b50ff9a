"""The profile of a run's compiled programs, and its files."""

import collections
import dataclasses
import gzip
import json
import os
from pathlib import Path
from typing import Any

import jax
import jinja2

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.trees import dtype_of
from simplenn_jax.config.config import Config, Flags, keyword_flags
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.reports.call_graph import UNATTRIBUTED, Measured, call_stack, functions
from simplenn_jax.reports.hlo import Operation, read_operations
from simplenn_jax.reports.trace import read_trace, traced
from simplenn_jax.runs.request import Request
from simplenn_jax.runs.train import run_train
from simplenn_jax.store.storage import write_atomically
from simplenn_jax.training.logbook import Snapshot
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.machine_rate import matrix_product_rate
from simplenn_jax.training.watchers import Watcher

MOST_SPANS = 50_000


@dataclasses.dataclass(frozen=True)
class Profile:
    """`summary` is what `simplenn profile --json` prints; `events` are the first operations, for Perfetto."""

    summary: dict[str, Any]
    events: list[dict[str, Any]] = dataclasses.field(repr=False)

    def html(self) -> str:
        template = Path(__file__).with_name("profile.html").read_text("utf-8")
        return jinja2.Environment(autoescape=True).from_string(template).render(self.summary)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write profile.json, profile.html and profile.trace.json.gz."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_atomically(Path(folder, "profile.json"), json.dumps(self.summary, indent=1).encode())
        write_atomically(Path(folder, "profile.html"), self.html().encode())
        trace = json.dumps({"traceEvents": self.events}).encode()
        write_atomically(Path(folder, "profile.trace.json.gz"), gzip.compress(trace, 1))


class Profiler(Watcher):
    """As a run's timer, it traces each program. A trace is reduced at once, so memory does not pile up."""

    def __init__(self) -> None:
        self._operations: dict[Any, dict[str, Operation]] = {}
        self._seconds: dict[tuple[Any, str], float] = collections.defaultdict(float)
        self._counts: dict[tuple[Any, str], int] = collections.Counter()
        self._events: list[dict[str, Any]] = []
        self._threads: dict[str, int] = {}
        self._clock = 0.0

    def watching(self, request: Request) -> Request:
        return dataclasses.replace(request, watchers=[*request.watchers, self], timer=self._timed)

    def compiled(self, loop: Loop, first: Snapshot, seconds: float) -> None:
        self._loop = loop
        self._devices = len(loop.data.execution.mesh.local_devices)
        self._earlier = len(first.logbook.history)

    def ended(self, loop: Loop, last: Snapshot) -> None:
        self._history = last.logbook.history[self._earlier :]

    def _timed(self, program: Any, *args: Any) -> tuple[Any, float]:
        if program not in self._operations:
            self._operations[program] = read_operations(program.as_text())
        operations = self._operations[program]
        result, seconds, data = traced(program, *args)
        timed = {name for name, operation in operations.items() if not operation.container}
        timing = read_trace(data, timed, operations, self._devices, (MOST_SPANS - len(self._events)) // 2)
        for name, count in timing.counts.items():
            self._counts[program, name] += count
            self._seconds[program, name] += timing.seconds.get(name, 0.0)
        stacks = {
            name: [frame.name for frame in call_stack(operations[name].scope)] for name in timing.seconds
        }
        for name, thread, start, duration in timing.spans:
            place = {"pid": 1, "tid": self._threads.setdefault(thread, len(self._threads) + 1), "ph": "X"}
            times = {"ts": self._clock * 1e6 + start / 1e3, "dur": duration / 1e3}
            about = {"operation": name, "stack": " > ".join(stacks[name])}
            self._events.append(
                {"name": (stacks[name] or [UNATTRIBUTED])[-1], **place, **times, "args": about}
            )
        self._clock += seconds
        return result, seconds

    def profile(self) -> Profile:
        if self._loop.config.transfer.exact_head:
            raise InputError(
                "an exact head takes no step, so there is nothing to profile; give --no_exact_head"
            )
        loop, mesh = self._loop, self._loop.data.execution.mesh
        measured = [
            Measured(self._operations[program][name], self._seconds[program, name], count)
            for (program, name), count in self._counts.items()
        ]
        history, dtype = self._history, dtype_of(loop.params)
        with jax.enable_x64(dtype.itemsize == 8):
            limit = matrix_product_rate(mesh, dtype) * self._devices / mesh.size
        summary = {
            "seconds": self._clock,
            "solver": loop.solver.name,
            "iterations": len(history),
            "cg_steps": sum(record.get("cg_steps", 0) for record in history),
            "devices": self._devices,
            "machine_gflops": limit,
            "functions": functions(measured, self._clock, self._devices),
        }
        return Profile(summary, self._events)


def shortened(given: Flags) -> Flags:
    """Without a limit of its own, a profile takes three iterations or one epoch."""
    config = Config().with_flags(**given)
    if config.given_limit is not None or config.limits.time_max or config.limits.step_max:
        return given
    return {**given, "steps": 3 if config.solver.unit == "iteration" else 1}


def profile(data: Dataset, net: Any = None, solver: Any = "newton", **options: Any) -> Profile:
    """Train briefly, with the arguments and `options` of `train`, and measure where the time goes."""
    profiler = Profiler()
    run_train(
        shortened(keyword_flags(options, data=data, net=net, solver=solver)), profiler.watching(Request())
    )
    return profiler.profile()
