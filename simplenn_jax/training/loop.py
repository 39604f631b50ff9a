"""The loop that drives every solver. It keeps the clock and the limits, and yields snapshots."""

import dataclasses
import math
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from simplenn_jax.base.compiling import executable
from simplenn_jax.base.trees import PyTree
from simplenn_jax.base.waiting import waited_seconds
from simplenn_jax.config.config import Config
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.execution import replicate
from simplenn_jax.objective.objective import Objective, is_random, model_of
from simplenn_jax.objective.statistics import with_statistics
from simplenn_jax.solvers.solver import Solver, advance, start
from simplenn_jax.solvers.status import Status, from_code
from simplenn_jax.training.evaluation import Evaluation
from simplenn_jax.training.hosts import agreed_status, largest
from simplenn_jax.training.logbook import Logbook, Snapshot

# timer(program, *args) gives the program's result and its seconds.
Timer = Callable[..., tuple[Any, float]]
# Within an epoch, the host looks at the clock about this often, and less often later in a run or if steps are
# slow. Each call of a program maps its working memory anew, which can take as long as half a step.
_SEGMENT_SECONDS, _LONGEST_SEGMENT, _SEGMENT_STEPS = 0.5, 2.0, 8


def run_timed(program: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return jax.block_until_ready(program(*args)), time.perf_counter() - began


@dataclasses.dataclass(frozen=True)
class Loop:
    """Made by `build_loop`. Its `config` has every choice made that was left to the memory plan."""

    config: Config
    objective: Objective
    data: Examples
    params: PyTree  # The first weights, on the host.
    key: Array
    evaluation: Evaluation
    peak_bytes: int
    seconds: float = 0.0  # What is on the clock before the first step.

    @property
    def solver(self) -> Solver:
        return self.config.solver

    def with_flags(self, **flags: Any) -> "Loop":
        """For limits, and for options on which the steps so far have not depended."""
        return dataclasses.replace(self, config=self.config.with_flags(**flags))

    def replicated(self, tree: PyTree) -> PyTree:
        return replicate(self.data.execution.mesh, tree)

    def _program(self, function: Callable[..., Any], *args: Any) -> Any:
        return executable(function, *args, backend=self.data.execution.backend)

    def _start_args(self) -> tuple[Any, ...]:
        return self.solver, self.objective, self.replicated(self.params), self.data, self.key

    def _advance_args(self, state: Any, iteration: int, steps: int) -> tuple[Any, ...]:
        stage = self.solver.stage(iteration + 1, self.data.total, is_random(self.objective))
        return stage, self.objective, state, self.data, self.key, np.int32(steps)

    def state_shapes(self) -> Any:
        return self._program(start, *self._start_args()).out_info

    def compile(self, iteration: int) -> None:
        """The programs for a run that goes on after `iteration`. They would else compile as they are met."""
        self._program(advance, *self._advance_args(self.state_shapes(), iteration, 0))

    def unbegun(self) -> Snapshot:
        return Snapshot(None, Logbook(self.params, seconds=self.seconds))

    def begun(self, timer: Timer = run_timed) -> Snapshot:
        args = self._start_args()
        state, seconds = timer(self._program(start, *args), *args)
        return Snapshot(state, self.unbegun().logbook.charged(seconds))

    def snapshots(
        self, now: Snapshot, timer: Timer = run_timed, origin: float | None = None
    ) -> Iterator[Snapshot]:
        """`now`, and then one after every few steps. The last one's status says why the run ended.

        With an `origin` of `waited_seconds`, the clock shows the whole wait since, and not only the steps.
        It holds no snapshot but the latest, because a state has several copies of the weights.
        """
        now, step_seconds = Snapshot(now.state, now.logbook), math.inf
        while True:
            status = agreed_status(self._status(now))
            yield now._replace(status=status)
            if status != Status.RUNNING:
                return
            now, step_seconds = self._advanced(now, self._next_steps(now, step_seconds), timer, origin)

    def _advanced(
        self, before: Snapshot, steps: int, timer: Timer, origin: float | None
    ) -> tuple[Snapshot, float]:
        """The snapshot after at most so many steps, and the seconds that each of them took."""
        args = self._advance_args(before.state, before.iteration, steps)
        (state, info), seconds = timer(self._program(advance, *args), *args)
        spent = seconds if origin is None else waited_seconds() - origin - before.logbook.seconds
        now = Snapshot(state, before.logbook.charged(spent))
        step_seconds = seconds / (now.steps - before.steps)
        if now.iteration > before.iteration and from_code(state.progress.status) != Status.DIVERGED:
            now = self._recorded(now, info._asdict())
        return now, step_seconds

    def rehearse(self, first: Snapshot) -> None:
        """Make a record and drop it, so that no later one waits for its programs to be traced."""
        self._recorded(first, {})

    def at_its_minimum(self) -> Snapshot:
        """The last snapshot of a run whose first weights are known to minimise f."""
        return self._recorded(self.unbegun()._replace(status=Status.CONVERGED), {"passes": np.float32(1)})

    def closed(self, last: Snapshot) -> Snapshot:
        """A run that ended inside an epoch gets a last record for that part."""
        history = last.logbook.history
        unrecorded = last.steps > (history[-1]["steps"] if history else 0)
        return (
            self._recorded(last, {}) if unrecorded and not last.status.failed else last._replace(record=None)
        )

    def _left(self, now: Snapshot) -> tuple[float, float]:
        """The seconds and the steps that the limits still allow."""
        limits = self.config.limits
        steps = math.inf if limits.step_max is None else limits.step_max - now.steps
        return (limits.time_max or math.inf) - now.logbook.seconds, steps

    def _status(self, now: Snapshot) -> Status:
        seconds, steps = self._left(now)
        for status in (now.status, from_code(now.state.progress.status)):
            if status != Status.RUNNING:
                return status
        if now.iteration >= self.config.limit or steps <= 0:
            return Status.ITERATION_LIMIT
        if now.logbook.waited >= (self.config.limits.patience or math.inf):
            return Status.NO_IMPROVEMENT
        return Status.TIME_LIMIT if seconds <= 0 else Status.RUNNING

    def _next_steps(self, now: Snapshot, step_seconds: float) -> int:
        """Every process gets the same answer."""
        seconds, steps = self._left(now)
        segment = max(_SEGMENT_SECONDS, now.logbook.seconds / 10, _SEGMENT_STEPS * step_seconds)
        count = max(1, int(min(min(segment, _LONGEST_SEGMENT, seconds / 2) / step_seconds, steps, 2**20)))
        return -largest(-count)[0]

    def completed(self, params: PyTree) -> tuple[PyTree, float]:
        """`params` with running statistics that belong to them, and the seconds that took."""
        if model_of(self.objective).group == 1:
            return params, 0.0
        args = self.objective, params, self.data, self.key
        return run_timed(self._program(with_statistics, *args), *args)

    def _recorded(self, now: Snapshot, info: dict[str, Any]) -> Snapshot:
        """With a further record; or else as diverged, if f is not finite."""
        reached = self.replicated(self.params) if now.state is None else self.solver.result(now.state)
        params, seconds = self.completed(reached)
        logbook = now.logbook.charged(seconds)
        values = {name.rstrip("_"): value.item() for name, value in info.items()}
        # A solver's own f is under that step's dropout and augmentation.
        is_exact = "f" not in values or not is_random(self.objective)
        f = values.pop("f") if "f" in values else self.evaluation.on_training(params).f
        if not math.isfinite(f):
            return Snapshot(now.state, logbook, Status.DIVERGED)
        figures, merit = self.evaluation.validated(params)
        weights = jax.device_get(params)
        record = {
            "iteration": len(logbook.history) + 1,
            "f": f,
            "seconds": logbook.seconds,
            **figures,
            **values,
            "steps": now.steps,
            "params_crc32": zlib.crc32(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(weights))),
        }
        if "passes" not in record:
            record["passes"] = self.solver.passes(now.state, (*logbook.history, record), self.data.total)
        record |= self.evaluation.measured(weights, record)
        logbook = logbook.with_record(
            record, weights, f if is_exact else None, merit, self.config.limits.keep
        )
        return Snapshot(now.state, logbook, now.status, record)
