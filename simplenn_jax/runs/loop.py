"""The loop that drives every solver: the clock, the limits, validation and the best weights."""

import dataclasses
import math
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simplenn_jax.compiling import executable
from simplenn_jax.errors import check_int, check_real
from simplenn_jax.network.layer import PyTree
from simplenn_jax.objective.examples import Examples, replicate
from simplenn_jax.objective.objective import Objective, is_random, mesh_of
from simplenn_jax.objective.values import penalty, score
from simplenn_jax.runs.hosts import largest
from simplenn_jax.solvers.solver import Solver, advance, start
from simplenn_jax.solvers.status import Status, from_code

Record = dict[str, Any]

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


@dataclasses.dataclass(frozen=True)
class Limits:
    """`steps` counts single updates, so it can end a run inside an epoch."""

    iterations: int
    seconds: float | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        check_int("the number of iterations or epochs", self.iterations, least=0)
        if self.seconds is not None:
            check_real("time_max", self.seconds, "(0, inf]")


@dataclasses.dataclass
class Memo:
    """All that the loop remembers besides the solver's state. `f` and `merit` belong to `best`."""

    best: PyTree
    f: float | None = None
    merit: float | None = None
    seconds: float = 0.0
    history: list[Record] = dataclasses.field(default_factory=list)


class Observer:
    """Override what you need."""

    def compiled(self, loop: "Loop") -> None:
        """The programs are ready, and training starts now."""

    def begun(self, loop: "Loop") -> None:
        """The first state exists."""

    def ticked(self, loop: "Loop") -> None:
        """Some steps were taken."""

    def recorded(self, loop: "Loop", record: Record) -> None:
        """An iteration or epoch ended, or the run did within an epoch."""

    def ended(self, loop: "Loop") -> None:
        """There will be no more records."""

    def stops(self) -> Status | None:
        return None


class Callback(Observer):
    """Calls a user's function with each record, and stops the run when it returns True."""

    def __init__(self, function: Callable[[Record], Any]) -> None:
        self._function, self._stop = function, False

    def recorded(self, loop: "Loop", record: Record) -> None:
        self._stop = bool(self._function(dict(record)))

    def stops(self) -> Status | None:
        return Status.STOPPED if self._stop else None


def run_timed(program: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return jax.block_until_ready(program(*args)), time.perf_counter() - began


def _evaluate(objective: Objective, params: PyTree, data: Examples) -> tuple[Array, Array, Array | None]:
    loss, accuracy = score(objective, params, data)
    return loss + penalty(objective, data, params), loss, accuracy


class Loop:
    """`execute(program, *args) -> (result, seconds)` runs each program whose time counts as training."""

    def __init__(
        self,
        objective: Objective,
        solver: Solver,
        params: PyTree,
        data: Examples,
        val: Examples | None,
        key: Array,
    ) -> None:
        self.objective, self.solver, self.data, self.val = objective, solver, data, val
        self.mesh = mesh_of(objective)
        self.memo = Memo(jax.device_get(params))
        self.state: Any = None
        self.compile_seconds = 0.0
        self.execute: Callable[..., tuple[Any, float]] = run_timed
        key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
        bits = replicate(self.mesh, jax.random.key_data(key))
        self._key = jax.random.wrap_key_data(bits, impl=jax.random.key_impl(key))
        self._step_seconds = math.inf

    def _compile(self, function: Callable[..., Any], *args: Any) -> Any:
        began = time.perf_counter()
        program = executable(function, *args)
        self.compile_seconds += time.perf_counter() - began
        return program

    def _start_args(self) -> tuple[Any, ...]:
        return self.solver, self.objective, replicate(self.mesh, self.memo.best), self.data, self._key

    def state_shapes(self) -> Any:
        return self._compile(start, *self._start_args()).out_info

    @property
    def steps(self) -> int:
        return int(self.state.progress.steps)

    @property
    def iteration(self) -> int:
        return int(self.state.progress.iteration)

    def run(self, limits: Limits, observers: Sequence[Observer] = ()) -> Status:
        """Go on from `state`, or from the start, until the solver, a limit or an observer says stop."""
        args = self._start_args()
        first = self._compile(start, *args)
        program = self._compile(
            advance, self.solver, self.objective, first.out_info, self.data, self._key, np.int32(0)
        )
        for observer in observers:
            observer.compiled(self)
        if self.state is None:
            self.state, self.memo.seconds = self.execute(first, *args)
        for observer in observers:
            observer.begun(self)
        while True:
            status, steps = self._decide(limits, observers)
            if status != Status.RUNNING:
                return status
            iteration, taken = self.iteration, self.steps
            args = self.solver, self.objective, self.state, self.data, self._key, np.int32(steps)
            (state, info), seconds = self.execute(program, *args)
            self._step_seconds = seconds / (int(state.progress.steps) - taken)
            self.state, self.memo.seconds = state, self.memo.seconds + seconds
            for observer in observers:
                observer.ticked(self)
            if from_code(state.progress.status) == Status.DIVERGED:
                return Status.DIVERGED
            if self.iteration > iteration and not self.record(observers, info._asdict()):
                return Status.DIVERGED

    def _decide(self, limits: Limits, observers: Sequence[Observer]) -> tuple[Status, int]:
        """Whether to stop, and else how many steps to take next. Every process gets the same answer."""
        left = math.inf if limits.seconds is None else limits.seconds - self.memo.seconds
        room = math.inf if limits.steps is None else limits.steps - self.steps
        reasons = [
            from_code(self.state.progress.status),
            Status.ITERATION_LIMIT if self.iteration >= limits.iterations else None,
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

    def record(self, observers: Sequence[Observer], info: dict[str, Array]) -> bool:
        """Add a line to the history and keep the best weights; or return False if f is not finite."""
        params, memo = self.solver.result(self.state), self.memo
        values = {"lambda" if name == "damping" else name: value.item() for name, value in info.items()}
        f = values.pop("f") if "f" in values else self._score(params, self.data)[0]
        if f is None or not math.isfinite(f):
            return False
        record: Record = {
            "iteration": len(memo.history) + 1,
            "f": f,
            "seconds": memo.seconds,
            "val_accuracy": None,
        }
        merit = None
        if self.val is not None:
            _, loss, record["val_accuracy"] = self._score(params, self.val)
            if record["val_accuracy"] is None:
                record["val_loss"] = loss
            merit = -(loss or 0.0) if record["val_accuracy"] is None else record["val_accuracy"]
        host = jax.device_get(params)
        if merit is None or memo.merit is None or merit > memo.merit:
            # Newton's own f is under that iteration's dropout and augmentation.
            memo.best, memo.merit, memo.f = host, merit, None if is_random(self.objective) else f
        checksum = zlib.crc32(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(host)))
        memo.history.append(record | values | {"steps": self.steps, "params_crc32": checksum})
        for observer in observers:
            observer.recorded(self, memo.history[-1])
        return True

    def finish(self, status: Status, observers: Sequence[Observer] = ()) -> Fit:
        """The outcome. A run that ended inside an epoch gets a last record for that part."""
        memo = self.memo
        unrecorded = self.steps > (memo.history[-1]["steps"] if memo.history else 0)
        if unrecorded and not status.failed and not self.record(observers, {}):
            status = Status.DIVERGED
        for observer in observers:
            observer.ended(self)
        f = self._score(replicate(self.mesh, memo.best), self.data)[0] if memo.f is None else memo.f
        params = jax.tree.map(jnp.asarray, memo.best)
        return Fit(
            params, memo.history, status, math.nan if f is None else f, memo.seconds, self.compile_seconds
        )
