"""Fitting a solver's horizon to the time limit, by timing the run's first steps.

Those steps are the same for any horizon that is long enough, so the run goes on from them.
"""

import dataclasses
import math
from collections.abc import Callable

from simplenn_jax.base.errors import notice
from simplenn_jax.solvers.fast_newton import FLAT_SHARE
from simplenn_jax.solvers.status import Status
from simplenn_jax.training.hosts import from_leader
from simplenn_jax.training.logbook import Snapshot
from simplenn_jax.training.loop import Loop

# A shared machine's speed drifts, so only the stretch between these shares of the run decides.
_SHARES = (0.2, 0.5)
_SAFETY = 0.99


def with_timed_horizon(
    loop: Loop, first: Snapshot, run: Callable[[Loop, Snapshot], Snapshot]
) -> tuple[Loop, Snapshot]:
    """A second loop, and the snapshot that it goes on from. The horizon of `loop` is the most to choose.

    If the run ends meanwhile, it gives `loop` itself and the last snapshot.
    """
    limits, most = loop.config.limits, loop.config.solver.horizon
    budget = limits.time_max or math.inf
    now, pace = first, (first.logbook.seconds - loop.seconds) / first.steps if first.steps else 0.0
    for share in _SHARES:
        seconds = from_leader(lambda share=share: loop.seconds + share * (budget - loop.seconds))
        steps = int(share * most) if limits.step_max is None else min(int(share * most), limits.step_max)
        before, now = now, run(loop.with_flags(time_max=seconds, step_max=steps), now)
        if now.status not in (Status.TIME_LIMIT, Status.ITERATION_LIMIT):
            return loop, now
        if now.steps > before.steps:
            pace = (now.logbook.seconds - before.logbook.seconds) / (now.steps - before.steps)

    per_epoch = math.ceil(loop.data.total / loop.solver.sample_size(loop.data.total))
    if not now.iteration:  # An epoch's statistics are not yet in the time. They cost less than four steps.
        pace *= 1 + 3 / max(per_epoch, 16)
    room = (_SAFETY * budget - now.logbook.seconds) / pace if pace > 0 else most
    least = max(now.steps, int((now.steps - 1) / FLAT_SHARE)) + 1
    horizon = from_leader(lambda: int(min(max(now.steps + room, least), most)))
    reason = (
        "more would not help, or the limits allow no more" if horizon == most else "as many as fit the time"
    )
    notice(f"{f'--horizon {horizon}':24} {horizon / per_epoch:.3g} epochs; {reason}")
    config = dataclasses.replace(loop.config.with_flags(horizon=horizon), times_horizon=False)
    return dataclasses.replace(loop, config=config), now
