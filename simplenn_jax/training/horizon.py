"""Fitting a solver's horizon to the time limit, by timing the run's first steps.

Those steps are the same for any horizon that is long enough, so the run goes on from them.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

from simplenn_jax.base.errors import notice
from simplenn_jax.solvers.fast_newton import FLAT_SHARE
from simplenn_jax.solvers.status import Status
from simplenn_jax.training.hosts import from_leader
from simplenn_jax.training.logbook import Snapshot
from simplenn_jax.training.loop import Loop

# A shared machine's speed drifts, so only the stretch between these shares of the run decides.
_SHARES = (0.2, 0.5)
# A prediction is made in float32, so it may cost half as much as training on an image.
_PREDICTION = 0.5
# Tracing the last programs and drawing the curves takes about these seconds, which a short run cannot spare.
_ENDING, _MOST_ENDING = 1.5, 0.05


class Afterwork(NamedTuple):
    """What follows the last step, and must fit the time too."""

    predictions: int = 0  # Of single images.
    twin: float = 0.0  # A further run, as a share of this one's steps.


class Reached(NamedTuple):
    """How far a run has come, without its state."""

    steps: int
    iteration: int
    seconds: float
    status: Status

    @staticmethod
    def by(now: Snapshot) -> "Reached":
        return Reached(now.steps, now.iteration, now.logbook.seconds, now.status)


def with_timed_horizon(loop: Loop, first: Reached, after: Afterwork, run: Callable[[Loop], Reached]) -> Loop:
    """A second loop, which goes on from the last `run`. The horizon of `loop` is the most to choose.

    If the run ends meanwhile, it gives `loop` itself.
    """
    limits, most = loop.config.limits, loop.config.solver.horizon
    budget = (1 - _MOST_ENDING) * (limits.time_max or math.inf)
    budget = max(budget, (limits.time_max or math.inf) - _ENDING)
    batch = loop.solver.sample_size(loop.data.total)
    now, pace = first, (first.seconds - loop.seconds) / first.steps if first.steps else 0.0

    def affordable() -> float:
        """The steps in all, at the latest pace. Half of the time goes to them, however much follows."""
        steps = now.steps + (budget - now.seconds) / pace if pace > 0 else most
        return max((steps - _PREDICTION * after.predictions / batch) / (1 + after.twin), steps / 2)

    for share in _SHARES:
        seconds = from_leader(lambda share=share: max(loop.seconds + share * (budget - loop.seconds), 1e-9))
        steps = from_leader(lambda share=share: int(share * min(affordable(), most)))
        steps = max(steps if limits.step_max is None else min(steps, limits.step_max), 0)
        before, now = now, run(loop.with_flags(time_max=seconds, step_max=steps))
        if now.status not in (Status.TIME_LIMIT, Status.ITERATION_LIMIT):
            return loop
        if now.steps > before.steps:
            pace = (now.seconds - before.seconds) / (now.steps - before.steps)

    per_epoch = math.ceil(loop.data.total / batch)
    if not now.iteration:  # An epoch's statistics are not yet in the time. They cost less than four steps.
        pace *= 1 + 3 / max(per_epoch, 16)
    least = max(now.steps, int((now.steps - 1) / FLAT_SHARE)) + 1
    horizon = from_leader(lambda: int(min(max(affordable(), least), most)))
    reason = (
        "more would not help, or the limits allow no more" if horizon == most else "as many as fit the time"
    )
    notice(f"{f'--horizon {horizon}':24} {horizon / per_epoch:.3g} epochs; {reason}")
    config = dataclasses.replace(loop.config.with_flags(horizon=horizon), times_horizon=False)
    return dataclasses.replace(loop, config=config)
