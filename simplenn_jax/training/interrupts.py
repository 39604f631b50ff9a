"""Ctrl-C and SIGTERM, taken only where a run's state is whole."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax

from simplenn_jax.solvers.status import Status
from simplenn_jax.training.logbook import Snapshot
from simplenn_jax.training.loop import Loop, Timer
from simplenn_jax.training.watchers import Watcher


class Interrupts(Watcher):
    """A signal abandons a running program at once; at any other moment it waits for the loop to ask."""

    def __init__(self, event: threading.Event | None = None) -> None:
        self.event = event or threading.Event()
        self._waiting = False

    def seen(self, loop: Loop, now: Snapshot) -> Status | None:
        return Status.INTERRUPTED if self.event.is_set() else None

    def _handle(self, number: int, frame: Any) -> None:
        self.event.set()
        # Several processes must agree on where to stop, so they finish the program first.
        if self._waiting and jax.process_count() == 1:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        numbers = (
            (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        )
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def around(self, timer: Timer) -> Timer:
        """`timer`, which a signal may abandon."""

        def guarded(*args: Any) -> Any:
            try:
                self._waiting = True
                if self.event.is_set() and jax.process_count() == 1:
                    raise KeyboardInterrupt
                return timer(*args)
            finally:
                self._waiting = False

        return guarded
