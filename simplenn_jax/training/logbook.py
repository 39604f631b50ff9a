"""What a run remembers besides its solver's state."""

import math
from typing import Any, NamedTuple

from simplenn_jax.base.trees import PyTree
from simplenn_jax.solvers.solver import Record
from simplenn_jax.solvers.status import Status
from simplenn_jax.tasks.task import Merit


class Leader(NamedTuple):
    """The record that has validated best."""

    params: PyTree
    iteration: int
    f: float | None
    merit: float
    error: float

    def is_surely_above(self, other: Merit) -> bool:
        """By over two standard errors. A loss that has exploded cannot hide behind its own huge error."""
        error = math.hypot(self.error, min(2 * self.error, other.error))
        return not other.value >= self.merit - 2 * error


class Logbook(NamedTuple):
    best: PyTree  # The weights to return if the run ends here; at first the initial ones.
    f: float | None = None  # Of `best`, where it is known.
    best_iteration: int | None = None  # The record that `best` belongs to.
    leader: Leader | None = None
    seconds: float = 0.0  # Of training.
    history: tuple[Record, ...] = ()

    def charged(self, seconds: float) -> "Logbook":
        return self._replace(seconds=self.seconds + seconds)

    def with_record(
        self, record: Record, params: PyTree, f: float | None, merit: Merit | None, keep: str
    ) -> "Logbook":
        """It chooses between these newest weights and those that have validated best."""
        iteration = record["iteration"]
        newest = self._replace(best=params, f=f, best_iteration=iteration, history=(*self.history, record))
        leader = self.leader
        if merit is None:
            return newest
        if leader is None or merit.value > leader.merit or math.isnan(leader.merit):
            return newest._replace(leader=Leader(params, iteration, f, *merit))
        if keep == "best" or leader.is_surely_above(merit):
            return newest._replace(best=leader.params, f=leader.f, best_iteration=leader.iteration)
        return newest

    @property
    def waited(self) -> int:
        """The records since validation last improved."""
        return len(self.history) - self.leader.iteration if self.leader else 0


class Snapshot(NamedTuple):
    """A run between two steps. It is whole, so the run can be saved here and go on."""

    state: Any  # The solver's; None before the run has begun.
    logbook: Logbook
    status: Status = Status.RUNNING
    record: Record | None = None  # The one that the last steps added to the history, if they did.

    @property
    def steps(self) -> int:
        return 0 if self.state is None else int(self.state.progress.steps)

    @property
    def iteration(self) -> int:
        return 0 if self.state is None else int(self.state.progress.iteration)
