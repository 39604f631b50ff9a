"""The loop that drives every solver: the clock, the limits, validation and the best weights."""

import dataclasses
import functools
import math
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simplenn_jax.base.compiling import executable
from simplenn_jax.base.trees import PyTree
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.execution import replicate
from simplenn_jax.objective.objective import Objective, is_random
from simplenn_jax.objective.values import penalty, score
from simplenn_jax.solvers.solver import Record, advance, start
from simplenn_jax.solvers.status import Status, from_code
from simplenn_jax.training.hosts import largest
from simplenn_jax.training.observers import Observer, run_timed
from simplenn_jax.training.plan import Plan

# Within an epoch, the host looks at the clock about this often.
_SEGMENT_SECONDS = 0.5


class Fit(NamedTuple):
    """`params` are the best on validation data, or without any the last; `f` is theirs."""

    params: PyTree
    history: list[Record]
    status: Status
    f: float
    seconds: float
    compile_seconds: float


@dataclasses.dataclass
class Logbook:
    """All that the loop remembers besides the solver's state."""

    best: PyTree  # The best weights on validation data, or the last recorded; at first the initial ones.
    f: float | None = None  # Of `best`, where it is known.
    merit: float | None = None  # Of `best`: its validation accuracy, or minus its validation loss.
    seconds: float = 0.0  # Of training.
    history: list[Record] = dataclasses.field(default_factory=list)


def _evaluate(objective: Objective, params: PyTree, data: Examples) -> tuple[Array, Array, Array | None]:
    loss, accuracy = score(objective, params, data)
    return loss + penalty(objective, data, params), loss, accuracy


class Loop:
    """Made by `build_loop`. Its `settings` have every choice made that was left to the memory plan."""

    def __init__(
        self,
        plan: Plan,
        objective: Objective,
        params: PyTree,
        key: Array,
        data: Examples,
        val: Examples | None,
    ) -> None:
        self.settings, self.peak_bytes = plan.settings, plan.peak.total
        self.objective, self.solver, self.data, self.val = objective, plan.settings.solver, data, val
        self.mesh = data.execution.mesh
        self.logbook = Logbook(jax.device_get(params))
        self.state: Any = None
        self.compile_seconds = 0.0
        key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
        bits = replicate(self.mesh, jax.random.key_data(key))
        self._key = jax.random.wrap_key_data(bits, impl=jax.random.key_impl(key))
        self._step_seconds = math.inf

    def _compile(self, function: Callable[..., Any], *args: Any) -> Any:
        began = time.perf_counter()
        program = executable(function, *args, low_memory=self.settings.low_memory)
        self.compile_seconds += time.perf_counter() - began
        return program

    def _start_args(self) -> tuple[Any, ...]:
        return self.solver, self.objective, replicate(self.mesh, self.logbook.best), self.data, self._key

    def state_shapes(self) -> Any:
        return self._compile(start, *self._start_args()).out_info

    def first_state(self) -> Any:
        return self._compile(start, *self._start_args())(*self._start_args())

    def restore(self, state: Any, logbook: Logbook) -> None:
        self.state, self.logbook = replicate(self.mesh, state), logbook

    @property
    def steps(self) -> int:
        return int(self.state.progress.steps)

    @property
    def iteration(self) -> int:
        return int(self.state.progress.iteration)

    def run(self, observers: Sequence[Observer] = (), last_step: float = math.inf) -> Status:
        """Go on from `state`, or from the start, until the solver, a limit or an observer says stop."""
        timer = functools.reduce(lambda inner, observer: observer.around(inner), observers, run_timed)
        args = self._start_args()
        first = self._compile(start, *args)
        program = self._compile(
            advance, self.solver, self.objective, first.out_info, self.data, self._key, np.int32(0)
        )
        for observer in observers:
            observer.compiled(self)
        if self.state is None:
            self.state, self.logbook.seconds = timer(first, *args)
        for observer in observers:
            observer.begun(self)
        while True:
            status, steps = self._decide(observers, last_step)
            if status != Status.RUNNING:
                return status
            iteration, taken = self.iteration, self.steps
            args = self.solver, self.objective, self.state, self.data, self._key, np.int32(steps)
            (state, info), seconds = timer(program, *args)
            self._step_seconds = seconds / (int(state.progress.steps) - taken)
            self.state, self.logbook.seconds = state, self.logbook.seconds + seconds
            for observer in observers:
                observer.ticked(self)
            if from_code(state.progress.status) == Status.DIVERGED:
                return Status.DIVERGED
            if self.iteration > iteration and not self._record(observers, info._asdict()):
                return Status.DIVERGED

    def _decide(self, observers: Sequence[Observer], last_step: float) -> tuple[Status, int]:
        """Whether to stop, and else how many steps to take next. Every process gets the same answer."""
        left, room = (self.settings.time_max or math.inf) - self.logbook.seconds, last_step - self.steps
        reasons = [
            from_code(self.state.progress.status),
            Status.ITERATION_LIMIT if self.iteration >= self.settings.limit else None,
            Status.TIME_LIMIT if room <= 0 or left <= 0 else None,
            *(observer.stops() for observer in observers),
        ]
        status = next((reason for reason in reasons if reason not in (None, Status.RUNNING)), Status.RUNNING)
        steps = max(1, int(min(min(_SEGMENT_SECONDS, left / 2) / self._step_seconds, room, 2**20)))
        place, fewest = largest(list(Status).index(status), -steps)
        return list(Status)[place], -fewest

    def _score(self, params: PyTree, data: Examples) -> list[float | None]:
        args = self.objective, params, data
        return [None if value is None else float(value) for value in self._compile(_evaluate, *args)(*args)]

    def _record(self, observers: Sequence[Observer], info: dict[str, Array]) -> bool:
        """Add a line to the history and keep the best weights; or return False if f is not finite."""
        params, logbook = self.solver.result(self.state), self.logbook
        values = {name.rstrip("_"): value.item() for name, value in info.items()}
        f = values.pop("f") if "f" in values else self._score(params, self.data)[0]
        if f is None or not math.isfinite(f):
            return False
        record: Record = {
            "iteration": len(logbook.history) + 1,
            "f": f,
            "seconds": logbook.seconds,
            "val_accuracy": None,
        }
        merit = None
        if self.val is not None:
            _, loss, record["val_accuracy"] = self._score(params, self.val)
            if record["val_accuracy"] is None:
                record["val_loss"] = loss
            merit = -(loss or 0.0) if record["val_accuracy"] is None else record["val_accuracy"]
        host = jax.device_get(params)
        if merit is None or logbook.merit is None or merit > logbook.merit:
            # Newton's own f is under that iteration's dropout and augmentation.
            logbook.best, logbook.merit, logbook.f = host, merit, None if is_random(self.objective) else f
        checksum = zlib.crc32(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(host)))
        logbook.history.append(record | values | {"steps": self.steps, "params_crc32": checksum})
        for observer in observers:
            observer.recorded(self, logbook.history[-1])
        return True

    def finish(self, status: Status, observers: Sequence[Observer] = ()) -> Fit:
        """The outcome. A run that ended inside an epoch gets a last record for that part."""
        logbook = self.logbook
        unrecorded = self.steps > (logbook.history[-1]["steps"] if logbook.history else 0)
        if unrecorded and not status.failed and not self._record(observers, {}):
            status = Status.DIVERGED
        for observer in observers:
            observer.ended(self)
        f = self._score(replicate(self.mesh, logbook.best), self.data)[0] if logbook.f is None else logbook.f
        params = jax.tree.map(jnp.asarray, logbook.best)
        return Fit(
            params,
            logbook.history,
            status,
            math.nan if f is None else f,
            logbook.seconds,
            self.compile_seconds,
        )
