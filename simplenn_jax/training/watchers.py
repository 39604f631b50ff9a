"""The one way to watch or stop a loop from outside."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from simplenn_jax.solvers.solver import Record
from simplenn_jax.solvers.status import Status
from simplenn_jax.training.hosts import agreed_status
from simplenn_jax.training.logbook import Snapshot
from simplenn_jax.training.loop import Loop


class Watcher:
    """Override what you need."""

    def compiled(self, loop: Loop, first: Snapshot, seconds: float) -> None:
        """The programs are ready, and training goes on from `first`."""

    def seen(self, loop: Loop, now: Snapshot) -> Status | None:
        """A status stops the run."""

    def ended(self, loop: Loop, last: Snapshot) -> None:
        """There will be no more snapshots."""


class Callback(Watcher):
    """Calls a user's function with each record, and stops the run when it returns True."""

    def __init__(self, function: Callable[[Record], Any]) -> None:
        self._function = function
        self._stop = False

    def seen(self, loop: Loop, now: Snapshot) -> Status | None:
        if now.record is not None:
            self._stop = bool(self._function(dict(now.record)))
        return Status.STOPPED if self._stop else None


def follow(loop: Loop, snapshots: Iterable[Snapshot], watchers: Sequence[Watcher]) -> Snapshot:
    """The last of `snapshots`, or the one at which a watcher or an interrupt stops them."""
    now = loop.unbegun()
    try:
        for now in snapshots:
            wishes = [watcher.seen(loop, now) for watcher in watchers]
            wish = agreed_status(next(filter(None, wishes), Status.RUNNING))
            if now.status == Status.RUNNING and wish != Status.RUNNING:
                return now._replace(status=wish)
    except KeyboardInterrupt:
        return now._replace(status=Status.INTERRUPTED)
    return now
