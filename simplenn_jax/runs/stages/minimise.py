"""From an open run to its `Outcome`."""

from simplenn_jax.base.compiling import compile_seconds
from simplenn_jax.runs.stages.keeping import Keeper
from simplenn_jax.solvers.status import Status
from simplenn_jax.training.horizon import with_timed_horizon
from simplenn_jax.training.logbook import Snapshot
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.verdict import Outcome, judged
from simplenn_jax.training.watchers import follow


def minimise(keeper: Keeper) -> Outcome:
    loop, now, watchers = keeper.loop, keeper.latest, keeper.request.watchers
    timer = keeper.interrupts.around(keeper.request.timer)

    def run(limited: Loop, first: Snapshot) -> Snapshot:
        return follow(loop, limited.snapshots(first, timer), [keeper, *watchers, keeper.interrupts])

    began = compile_seconds()
    loop.compile(now.iteration)
    for watcher in watchers:
        watcher.compiled(loop, now, compile_seconds() - began)
    now = loop.begun(timer) if now.state is None else now
    if loop.config.times_horizon:
        loop, now = with_timed_horizon(loop, now, run)
        keeper.begin(loop)
    if not loop.config.times_horizon:
        now = run(loop, now)

    if not now.status.failed:
        keeper.save_checkpoint(now)
    if now.status == Status.INTERRUPTED:
        raise KeyboardInterrupt
    # A record of part of an epoch stays out of the checkpoint: a longer run would not have it.
    last = keeper.latest = loop.closed(now)
    for watcher in watchers:
        if last.record is not None:
            watcher.seen(loop, last)
        watcher.ended(loop, last)
    return judged(loop, last)._replace(compile_seconds=compile_seconds() - began)
