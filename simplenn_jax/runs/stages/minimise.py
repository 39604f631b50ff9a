"""From an open run to its `Outcome`."""

import dataclasses
import math

from simplenn_jax.base.compiling import compile_seconds
from simplenn_jax.base.errors import notice
from simplenn_jax.base.waiting import waited_seconds
from simplenn_jax.runs.stages.keeping import Keeper
from simplenn_jax.solvers.status import Status
from simplenn_jax.training.horizon import Reached, with_timed_horizon
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.verdict import Outcome, judged
from simplenn_jax.training.watchers import follow

_LEAST_SECONDS = 5


def _after_waiting(loop: Loop, seconds: float) -> Loop:
    """However long the start took, a few seconds, or half of a small budget, are left for training."""
    loop = dataclasses.replace(loop, seconds=loop.seconds + seconds)
    budget = loop.config.limits.time_max or math.inf
    if (least := loop.seconds + min(budget / 2, _LEAST_SECONDS)) <= budget:
        return loop
    notice(f"the start took {loop.seconds:.1f} s of the budget, so the run may take {least:.1f} s in all")
    return loop.with_flags(time_max=least)


def _solved(keeper: Keeper) -> Outcome:
    """An exact head starts at the minimum, so the run has one record and no step."""
    loop, began = keeper.loop, compile_seconds()
    last = keeper.latest = loop.at_its_minimum()
    for watcher in keeper.request.watchers:
        watcher.compiled(loop, loop.unbegun(), compile_seconds() - began)
        watcher.seen(loop, last)
        watcher.ended(loop, last)
    return judged(loop, last)._replace(compile_seconds=compile_seconds() - began)


def _trained(keeper: Keeper) -> Loop:
    """The loop that has run. A state is large, so the keeper alone holds the latest snapshot."""
    loop, timer = keeper.loop, keeper.interrupts.around(keeper.request.timer)
    began, origin = compile_seconds(), waited_seconds()
    loop.compile(keeper.latest.iteration)
    for watcher in keeper.request.watchers:
        watcher.compiled(loop, keeper.latest, compile_seconds() - began)
    if is_fresh := keeper.latest.state is None:
        keeper.latest = loop.begun(timer)
    if loop.config.counts_waiting:
        loop.rehearse(keeper.latest)
    if loop.config.counts_waiting and is_fresh:
        loop = _after_waiting(loop, waited_seconds() - origin)
        keeper.begin(loop)
        keeper.latest = keeper.latest._replace(logbook=loop.unbegun().logbook)
    clock_start = waited_seconds() - keeper.latest.logbook.seconds if loop.config.counts_waiting else None

    def run(limited: Loop) -> Reached:
        watchers = [keeper, *keeper.request.watchers, keeper.interrupts]
        keeper.latest = follow(loop, limited.snapshots(keeper.latest, timer, clock_start), watchers)
        return Reached.by(keeper.latest)

    if loop.config.times_horizon:
        loop = with_timed_horizon(loop, Reached.by(keeper.latest), keeper.problem.afterwork, run)
        keeper.begin(loop)
    if not loop.config.times_horizon:
        run(loop)
    return loop


def minimise(keeper: Keeper) -> Outcome:
    if keeper.loop.config.transfer.exact_head:
        return _solved(keeper)
    began = compile_seconds()
    loop = _trained(keeper)
    now = keeper.latest
    if not now.status.failed:
        keeper.save_checkpoint(now)
    if now.status == Status.INTERRUPTED:
        raise KeyboardInterrupt
    # A record of part of an epoch stays out of the checkpoint: a longer run would not have it.
    last = keeper.latest = loop.closed(now)
    for watcher in keeper.request.watchers:
        if last.record is not None:
            watcher.seen(loop, last)
        watcher.ended(loop, last)
    return judged(loop, last)._replace(compile_seconds=compile_seconds() - began)
