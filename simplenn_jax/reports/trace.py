"""Measuring each operation of a running program with JAX's profiler."""

import array
import collections
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxlib import _profiler  # pyright: ignore[reportAttributeAccessIssue]

from simplenn_jax.training.loop import run_timed


class Span(NamedTuple):
    """Times are nanoseconds since the trace began."""

    operation: str
    thread: str
    start: float
    duration: float


class Timing(NamedTuple):
    """For each operation, its seconds averaged over devices, and its count summed over them."""

    seconds: dict[str, float]
    counts: dict[str, int]
    spans: list[Span]


def traced(program: Callable[..., Any], *args: Any) -> tuple[Any, float, Any]:
    """The result, its seconds, and the trace."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level, options.enable_hlo_proto = 0, 1, False
    # `jax.profiler.trace` would also write the trace as JSON, which takes longer than the run.
    session = _profiler.ProfilerSession(options)
    try:
        result, seconds = run_timed(program, *args)
    finally:
        data = session.stop_and_get_profile_data()
    return result, seconds, data


def share_time(starts: dict[str, Any], ends: dict[str, Any], devices: int) -> dict[str, float]:
    """Seconds by operation, from nanoseconds. While more run than there are devices, they share the time."""
    times = np.concatenate([[0.0], *starts.values(), *ends.values()])
    opened = sum(map(len, starts.values()))
    order = np.argsort(times, kind="stable")
    running = np.cumsum(np.where(order == 0, 0, np.where(order <= opened, 1, -1)))[:-1]
    times = times[order]
    clock = np.concatenate([[0], np.cumsum(np.diff(times) / np.maximum(running, devices))])
    return {
        name: float(np.interp(ends[name], times, clock).sum() - np.interp(starts[name], times, clock).sum())
        / 1e9
        for name in starts
    }


def read_trace(
    data: Any, timed: Collection[str], counted: Collection[str], devices: int, most_spans: int
) -> Timing:
    starts, finishes, marks = (collections.defaultdict(lambda: array.array("d")) for _ in range(3))
    spans: list[Span] = []
    cpu, names = jax.default_backend() == "cpu", {f"end: {name}": name for name in timed}
    lines = [
        (plane.name, line) for plane in data.planes for line in plane.lines if cpu or "device" in plane.name
    ]
    for plane, line in lines:
        thread, room = f"{plane} {line.name}", len(spans) + most_spans // min(len(lines), 2 * devices)
        for event in line.events:
            name = event.name if cpu else dict(event.stats).get("hlo_op", event.name)
            if name in counted:
                starts[name].append(event.start_ns)
                finishes[name].append(event.end_ns)
                if len(spans) < room and name in timed:
                    spans.append(Span(name, thread, event.start_ns, event.duration_ns))
            elif name in names:
                # On CPU an operation may go on in other threads after its own event, until this mark.
                marks[names[name]].append(event.start_ns)
    begun = {name: times for name, times in starts.items() if name in timed}
    ends = {name: marks[name] if len(marks[name]) == len(begun[name]) else finishes[name] for name in begun}
    return Timing(
        share_time(begun, ends, devices), {name: len(times) for name, times in starts.items()}, spans
    )
