"""A clock for the user's wait. It stands still only while XLA compiles what was not in the cache."""

import functools
import threading
import time
from typing import Any

import jax.monitoring

_thread = threading.local()


def _on_event(event: str, **_: Any) -> None:
    if event == "/jax/compilation_cache/cache_hits":
        _thread.was_cached = True


def _on_duration(event: str, duration_secs: float, **_: Any) -> None:
    if event == "/jax/core/compile/backend_compile_duration":
        if not getattr(_thread, "was_cached", False):
            _thread.cold = getattr(_thread, "cold", 0.0) + duration_secs
        _thread.was_cached = False


@functools.cache
def _listen() -> None:
    jax.monitoring.register_event_listener(_on_event)
    jax.monitoring.register_event_duration_secs_listener(_on_duration)


def waited_seconds() -> float:
    _listen()
    return time.perf_counter() - getattr(_thread, "cold", 0.0)
