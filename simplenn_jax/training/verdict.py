"""A finished run's outcome, which says so if it is of no use, with the likely cause."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from simplenn_jax.base.errors import notice, warn
from simplenn_jax.base.trees import PyTree
from simplenn_jax.objective.objective import C_of
from simplenn_jax.solvers.any_optax import OptaxSolver
from simplenn_jax.solvers.solver import Record
from simplenn_jax.solvers.status import Status
from simplenn_jax.training.evaluation import Evaluation, Scores
from simplenn_jax.training.logbook import Snapshot
from simplenn_jax.training.loop import Loop

# A run that ends at over this many times its first f has diverged.
_DIVERGENCE = 10
# The outcome is judged on this many training instances.
_JUDGED = 2048
_FEW_STEPS = 20


class Fit(NamedTuple):
    """`params` are the last, unless earlier ones validated better by more than chance; `f` is theirs."""

    params: PyTree
    history: list[Record]
    status: Status
    f: float
    seconds: float
    compile_seconds: float


class Outcome(NamedTuple):
    loop: Loop  # As it ran at the end.
    last: Snapshot
    compile_seconds: float = 0.0
    doubt: str | None = None
    start: Record | None = None  # Like a record, for the first weights. Its f is from a sample.

    def doubting(self, doubt: str | None) -> "Outcome":
        """Only the first doubt is said, because the others follow from it."""
        if doubt is None or self.doubt is not None:
            return self
        warn(doubt)
        return self._replace(doubt=doubt)

    def doubting_part(self, part: str, decided: tuple | None) -> "Outcome":
        guessing = decided and self.loop.evaluation.task.doubt(decided[0], decided[1], part)
        cause = "check that both parts have the same labels and scale, or add data or augmentation (--shift)"
        return self.doubting(
            f"{guessing}, although it learnt the training data; {cause}" if guessing else None
        )

    def fit(self) -> Fit:
        logbook = self.last.logbook
        params = jax.tree.map(jnp.asarray, logbook.best)
        f = math.nan if logbook.f is None else logbook.f
        return Fit(params, list(logbook.history), self.last.status, f, logbook.seconds, self.compile_seconds)


def _doubt(loop: Loop, first: Scores, last: Scores, steps: int) -> str | None:
    """What is wrong with the outcome on the training data, if anything."""
    has_rate = isinstance(loop.solver, OptaxSolver)
    advice = "try a lower learning rate (--lr)" if has_rate else "check the scale of the pixels (--scale)"
    # From a good start, f on a small sample can rise by chance.
    sample = loop.evaluation.f_sample or _JUDGED
    if last.f > first.f + (2 / math.sqrt(sample) if sample < loop.data.total else 1e-3) * abs(first.f):
        return f"f rose from {first.f:.3g} to {last.f:.3g}, so the model is worse than it began; {advice}"
    guessing = last.decided and loop.evaluation.task.doubt(*last.decided, "training")
    if not guessing:
        return None
    # Either the weights were shrunk, or shrinking them is nearly all that the solver has to gain.
    if last.f - last.loss < (first.f - first.loss) / 2 or last.f > 2 * last.loss:
        C = C_of(loop.objective, loop.data.y, loop.data.total)
        cause = f"the regulariser is too strong for this data and network, so raise --C from {C:g}"
    elif steps < _FEW_STEPS:
        cause = f"it took only {steps} steps, so raise the limit (--time_max, --epoch_max or --iter_max)"
    else:
        cause = f"check the labels and the images with `simplenn data`; {advice}"
    return f"{guessing}: {cause}, or let `simplenn auto` choose"


def _start_record(loop: Loop, params: PyTree, f: float) -> Record:
    figures, _ = loop.evaluation.validated(params)
    record = {"iteration": 0, "f": f, "seconds": loop.seconds, "steps": 0, "passes": 0.0, **figures}
    record = {
        name: value if value is None or math.isfinite(value) else None for name, value in record.items()
    }
    return record | loop.evaluation.measured(jax.device_get(params), record)


def _has_gained(evaluation: Evaluation, first: PyTree, last: PyTree) -> bool:
    before, after = (evaluation.validated(params)[1] for params in (first, last))
    return before is None or after is None or after.value > before.value


def judged(loop: Loop, last: Snapshot) -> Outcome:
    """With the f of its best weights. The status changes only if f grew tenfold."""
    evaluation, logbook = loop.evaluation, last.logbook
    best = loop.replicated(logbook.best)
    if logbook.f is None:
        last = last._replace(logbook=logbook._replace(f=evaluation.on_training(best).f))
    outcome = Outcome(loop, last)
    if not logbook.history and last.status == Status.TIME_LIMIT:
        return outcome.doubting("the time ran out before the first step, so raise the limit (--time_max)")
    if not logbook.history or last.status.failed:
        return outcome
    initial, _ = loop.completed(loop.replicated(loop.params))
    first = evaluation.on_training(initial, _JUDGED)
    outcome = outcome._replace(start=_start_record(loop, initial, first.f))
    if logbook.history[-1]["f"] > _DIVERGENCE * first.f > 0:
        return outcome._replace(last=last._replace(status=Status.DIVERGED))
    if loop.config.limits.keep == "gain" and not _has_gained(evaluation, initial, best):
        notice("training gained nothing on the validation data, so the first weights are kept")
        f = evaluation.on_training(best := initial).f
        kept = logbook._replace(best=jax.device_get(initial), f=f, best_iteration=0)
        outcome = outcome._replace(last=last._replace(logbook=kept))
    outcome = outcome.doubting(_doubt(loop, first, evaluation.on_training(best, _JUDGED), last.steps))
    if outcome.doubt or evaluation.val is None:
        return outcome
    return outcome.doubting_part("validation", evaluation.on_validation(best).decided)
