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
from simplenn_jax.base.errors import warn
from simplenn_jax.base.trees import PyTree
from simplenn_jax.objective.examples import Examples, evenly
from simplenn_jax.objective.execution import replicate
from simplenn_jax.objective.objective import C_of, Objective, for_inputs, is_random, model_of
from simplenn_jax.objective.statistics import with_statistics
from simplenn_jax.objective.values import Score, penalty, score
from simplenn_jax.solvers.solver import Record, advance, start
from simplenn_jax.solvers.status import Status, from_code
from simplenn_jax.training import verdict
from simplenn_jax.training.hosts import largest
from simplenn_jax.training.observers import Observer, run_timed
from simplenn_jax.training.plan import Plan
from simplenn_jax.training.verdict import Measures

# Within an epoch, the host looks at the clock about this often.
_SEGMENT_SECONDS = 0.5
# The outcome is judged on this many training instances.
_JUDGED = 2048


class Fit(NamedTuple):
    """`params` are the last, unless earlier ones validated better by more than chance; `f` is theirs."""

    params: PyTree
    history: list[Record]
    status: Status
    f: float
    seconds: float
    compile_seconds: float


class Leader(NamedTuple):
    """The record that has validated best."""

    params: PyTree
    iteration: int
    f: float | None
    merit: float
    loss_error: float


@dataclasses.dataclass
class Logbook:
    """All that the loop remembers besides the solver's state."""

    best: PyTree  # The weights to return if the run ends here; at first the initial ones.
    f: float | None = None  # Of `best`, where it is known.
    best_iteration: int | None = None  # The record that `best` belongs to.
    leader: Leader | None = None
    seconds: float = 0.0  # Of training.
    history: list[Record] = dataclasses.field(default_factory=list)


def _evaluate(objective: Objective, params: PyTree, data: Examples) -> tuple[Array, Score]:
    found = score(objective, params, data)
    return found.loss + penalty(objective, data, params), found


@functools.cache
def _sampler(most: int) -> Callable[[Examples], Examples]:
    return functools.partial(evenly, most=most)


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
        # A function may take validation inputs of another shape.
        other = val is not None and val.instance != data.instance and val.instance
        self._validating = (
            for_inputs(objective, params, other.update(shape=(1, *other.shape))) if other else objective
        )
        self.mesh = data.execution.mesh
        self._initial = jax.device_get(params)
        self.logbook = Logbook(self._initial)
        self.doubts: list[str] = []  # What `finish` found wrong with the outcome.
        self.state: Any = None
        self.compile_seconds = 0.0
        key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
        bits = replicate(self.mesh, jax.random.key_data(key))
        self._key = jax.random.wrap_key_data(bits, impl=jax.random.key_impl(key))
        self._step_seconds, self._begun, self._timer = math.inf, False, run_timed

    def _compile(self, function: Callable[..., Any], *args: Any) -> Any:
        began = time.perf_counter()
        program = executable(function, *args, backend=self.data.execution.backend)
        self.compile_seconds += time.perf_counter() - began
        return program

    def _start_args(self) -> tuple[Any, ...]:
        return self.solver, self.objective, replicate(self.mesh, self._initial), self.data, self._key

    def state_shapes(self) -> Any:
        return self._compile(start, *self._start_args()).out_info

    def first_state(self) -> Any:
        return self._compile(start, *self._start_args())(*self._start_args())

    def restore(self, state: Any, logbook: Logbook) -> None:
        self.state, self.logbook = replicate(self.mesh, state), logbook

    def charge(self, seconds: float) -> None:
        """Count work that was done for the run outside it."""
        self.logbook.seconds += seconds

    def change_option(self, flag: str, value: Any) -> None:
        """Go on with another value of a solver's option. The steps so far must not depend on it."""
        self.settings = self.settings.with_flags({flag: value})
        self.solver = self.settings.solver

    @property
    def steps(self) -> int:
        return int(self.state.progress.steps)

    @property
    def iteration(self) -> int:
        return int(self.state.progress.iteration)

    def run(self, observers: Sequence[Observer] = (), last_step: float = math.inf) -> Status:
        """Go on from `state`, or from the start, until the solver, a limit or an observer says stop."""
        self._timer = functools.reduce(lambda inner, observer: observer.around(inner), observers, run_timed)
        if not self._begun:
            self._begin(observers)
        while True:
            status, steps = self._decide(observers, last_step)
            if status != Status.RUNNING:
                return status
            iteration, taken = self.iteration, self.steps
            stage = self.solver.stage(self.objective, self.state, self.data.total)
            (state, info), seconds = self._timed(
                advance, stage, self.objective, self.state, self.data, self._key, np.int32(steps)
            )
            self._step_seconds = seconds / (int(state.progress.steps) - taken)
            self.state = state
            for observer in observers:
                observer.ticked(self)
            if from_code(state.progress.status) == Status.DIVERGED:
                return Status.DIVERGED
            if self.iteration > iteration and not self._record(observers, info._asdict()):
                return Status.DIVERGED

    def _begin(self, observers: Sequence[Observer]) -> None:
        stage = (
            self.solver
            if self.state is None
            else self.solver.stage(self.objective, self.state, self.data.total)
        )
        self._compile(advance, stage, self.objective, self.state_shapes(), self.data, self._key, np.int32(0))
        for observer in observers:
            observer.compiled(self)
        if self.state is None:
            self.state, _ = self._timed(start, *self._start_args())
        self._begun = True
        for observer in observers:
            observer.begun(self)

    def _timed(self, function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
        result, seconds = self._timer(self._compile(function, *args), *args)
        self.charge(seconds)
        return result, seconds

    def _decide(self, observers: Sequence[Observer], last_step: float) -> tuple[Status, int]:
        """Whether to stop, and else how many steps to take next. Every process gets the same answer."""
        left, room = (self.settings.time_max or math.inf) - self.logbook.seconds, last_step - self.steps
        leader = self.logbook.leader
        waited = len(self.logbook.history) - leader.iteration if leader else 0
        allowed = math.inf if self.settings.step_max is None else self.settings.step_max - self.steps
        reasons = [
            from_code(self.state.progress.status),
            Status.ITERATION_LIMIT if self.iteration >= self.settings.limit or allowed <= 0 else None,
            Status.NO_IMPROVEMENT if waited >= (self.settings.patience or math.inf) else None,
            Status.TIME_LIMIT if room <= 0 or left <= 0 else None,
            *(observer.stops() for observer in observers),
        ]
        status = next((reason for reason in reasons if reason not in (None, Status.RUNNING)), Status.RUNNING)
        steps = max(1, int(min(min(_SEGMENT_SECONDS, left / 2) / self._step_seconds, room, allowed, 2**20)))
        place, fewest = largest(list(Status).index(status), -steps)
        return list(Status)[place], -fewest

    def _sample(self, most: int | None) -> Examples:
        small = most is None or self.data.total <= most
        return self.data if small else self._compile(_sampler(most), self.data)(self.data)

    def _measure(self, params: PyTree, data: Examples) -> Measures:
        # Mirroring belongs to prediction, and is no part of f.
        objective = (
            self._validating if data is self.val else dataclasses.replace(self.objective, mirror=False)
        )
        f, found = self._compile(_evaluate, objective, params, data)(objective, params, data)
        loss, count = float(found.loss), int(data.count)
        variance = max(float(found.squared_loss) - loss * loss, 0)
        measures = verdict.measures(float(f), loss, found.right, found.shares, count)
        return measures._replace(loss_error=math.sqrt(variance / count))

    def as_weighted(self, found: Measures) -> Measures:
        return found.as_weighted(self.objective.class_weights is not None)

    def _completed(self, params: PyTree) -> tuple[PyTree, float]:
        """`params` with running statistics that belong to them, and the seconds that took."""
        if model_of(self.objective).group == 1:
            return params, 0.0
        args = self.objective, params, self.data, self._key
        return run_timed(self._compile(with_statistics, *args), *args)

    def current_params(self) -> PyTree:
        return self._completed(self.solver.result(self.state))[0]

    def _record(self, observers: Sequence[Observer], info: dict[str, Array]) -> bool:
        """Add a line to the history and keep the best weights; or return False if f is not finite."""
        logbook, (params, seconds) = self.logbook, self._completed(self.solver.result(self.state))
        self.charge(seconds)
        values = {name.rstrip("_"): value.item() for name, value in info.items()}
        # A solver's own f is under that step's dropout and augmentation.
        exact = "f" not in values or not is_random(self.objective)
        f = (
            values.pop("f")
            if "f" in values
            else self._measure(params, self._sample(self.settings.f_sample)).f
        )
        if not math.isfinite(f):
            return False
        record: Record = {
            "iteration": len(logbook.history) + 1,
            "f": f,
            "seconds": logbook.seconds,
            "val_accuracy": None,
        }
        host, found = jax.device_get(params), None
        if self.val is not None:
            found = self._measure(params, self.val)
            record["val_accuracy"] = found.accuracy
            record |= {"val_loss": found.loss} if found.accuracy is None else {}
            record |= {} if found.balanced is None else {"val_balanced_accuracy": found.balanced}
        self._keep(host, record["iteration"], f if exact else None, found and self.as_weighted(found))
        checksum = zlib.crc32(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(host)))
        logbook.history.append(record | values | {"steps": self.steps, "params_crc32": checksum})
        for observer in observers:
            observer.recorded(self, logbook.history[-1])
        return True

    def _keep(self, params: PyTree, iteration: int, f: float | None, found: Measures | None) -> None:
        """Choose between the newest weights and those that have validated best."""
        logbook = self.logbook
        logbook.best, logbook.best_iteration, logbook.f = params, iteration, f
        if found is None:
            return
        leader, merit = logbook.leader, verdict.merit(found)
        if leader is None or merit > leader.merit or math.isnan(leader.merit):
            logbook.leader = Leader(params, iteration, f, merit, found.loss_error)
        elif self.settings.keep == "best" or verdict.is_surely_worse(found, leader.merit, leader.loss_error):
            logbook.best, logbook.best_iteration, logbook.f = leader.params, leader.iteration, leader.f

    def finish(self, status: Status, observers: Sequence[Observer] = ()) -> Fit:
        """The outcome. A run that ended inside an epoch gets a last record for that part."""
        logbook = self.logbook
        unrecorded = self.steps > (logbook.history[-1]["steps"] if logbook.history else 0)
        if unrecorded and not status.failed and not self._record(observers, {}):
            status = Status.DIVERGED
        for observer in observers:
            observer.ended(self)
        best = replicate(self.mesh, logbook.best)
        f = self._measure(best, self._sample(self.settings.f_sample)).f if logbook.f is None else logbook.f
        if logbook.history and not status.failed:
            status = self._judged(status, best)
        elif status == Status.TIME_LIMIT:
            self.add_doubt("the time ran out before the first step, so raise the limit (--time_max)")
        params = jax.tree.map(jnp.asarray, logbook.best)
        return Fit(params, logbook.history, status, f, logbook.seconds, self.compile_seconds)

    def _judged(self, status: Status, best: PyTree) -> Status:
        """Warn of an outcome that is of no use. The status changes only if f grew tenfold."""
        sample, history = self._sample(self.settings.f_sample or _JUDGED), self.logbook.history
        first = self._measure(self._completed(replicate(self.mesh, self._initial))[0], sample)
        if history[-1]["f"] > verdict.DIVERGENCE * first.f > 0:
            return Status.DIVERGED
        found = self.as_weighted(self._measure(best, sample))
        doubt = verdict.doubt(
            first,
            found,
            int(sample.count),
            self.steps,
            C_of(self.objective, self.data.y, self.data.total),
            self.solver.advice,
            sample is not self.data,
        )
        if not doubt and self.val is not None and found.accuracy is not None:
            doubt = verdict.on_other_data(
                "validation", self.as_weighted(self._measure(best, self.val)), self.val.total
            )
        self.add_doubt(doubt)
        return status

    def add_doubt(self, doubt: str | None) -> None:
        """Only the first is said, because the others follow from it."""
        if doubt and not self.doubts:
            self.doubts.append(doubt)
            warn(doubt)
