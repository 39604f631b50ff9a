"""What a sweep or `reproduce` must tell the runs inside a user's function, which cannot carry it to them."""

import contextlib
import contextvars
import dataclasses
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Surroundings:
    stop: threading.Event | None = None  # Setting it interrupts the run.
    memory: int | None = None  # This trial's share, while others run beside it.
    known: dict[str, Any] | None = None  # The functions of earlier trials, for `as_before`.
    repeats: tuple[Path, Path] | None = None  # A new folder, and the finished one that it repeats.


_current = contextvars.ContextVar("surroundings", default=Surroundings())  # noqa: B039


def surroundings() -> Surroundings:
    return _current.get()


@contextlib.contextmanager
def surrounded_by(given: Surroundings) -> Iterator[None]:
    token = _current.set(given)
    try:
        yield
    finally:
        _current.reset(token)
