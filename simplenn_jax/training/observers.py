"""The one way to watch or stop a loop from outside."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax

from simplenn_jax.solvers.solver import Record
from simplenn_jax.solvers.status import Status

if TYPE_CHECKING:
    from simplenn_jax.training.loop import Loop

# timer(program, *args) gives the program's result and its seconds.
Timer = Callable[..., tuple[Any, float]]


def run_timed(program: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return jax.block_until_ready(program(*args)), time.perf_counter() - began


class Observer:
    """Override what you need."""

    def around(self, timer: Timer) -> Timer:
        """What runs each program whose time counts as training, in place of `timer`."""
        return timer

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
