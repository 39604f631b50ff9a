"""From a run's `Outcome` to its `Model`: calibrated, tested and saved."""

import dataclasses
from typing import Any

import numpy as np

from simplenn_jax.base.errors import warn
from simplenn_jax.base.mapped import collected, in_blocks
from simplenn_jax.config.config import Config
from simplenn_jax.data.dataset import some_rows
from simplenn_jax.runs.stages.keeping import Keeper
from simplenn_jax.runs.stages.resolve import Problem
from simplenn_jax.runs.stages.roster import Roster
from simplenn_jax.runs.stages.unseen import scores_unseen, unseen_scores
from simplenn_jax.store.held_out import HeldOut
from simplenn_jax.tasks.estimate import estimate_of
from simplenn_jax.tasks.task import Task
from simplenn_jax.trained.features import scores_of
from simplenn_jax.trained.model import Model
from simplenn_jax.training.verdict import Outcome

_MOST_CALIBRATING = 5000
# So many images show how far bfloat16 moves an output. A call within a few times that is a close one.
_COMPARED, _CLOSE = 8, 3


def _held_out(
    model: Model, problem: Problem, outcome: Outcome, keeper: Keeper
) -> tuple[Model, HeldOut | None]:
    """The model, calibrated if that was asked for; and its scores on images that are truly new to it."""
    assert problem.roster is not None
    preprocessing = None if outcome.loop.data.scaling is None else model.preprocessing
    z, targets, rows, method = unseen_scores(
        outcome, preprocessing, problem.head, problem.roster, keeper.interrupts
    )
    is_finite, is_new = np.isfinite(z).all(), problem.roster.is_new[rows]
    if outcome.loop.config.learning.calibrate and model.meaning.has_probabilities:
        used = np.flatnonzero(is_new | ~is_new.any())
        used = used[some_rows(len(used), _MOST_CALIBRATING)]
        calibration = model.meaning.calibration(z[used], targets[used]) if is_finite else None
        if calibration is None:
            warn("the probabilities are not calibrated, because no unseen image could be scored")
        model = dataclasses.replace(model, calibration=calibration)
    is_honest = method and is_finite and is_new.any()
    return model, HeldOut(z[is_new], targets[is_new], rows[is_new], str(method)) if is_honest else None


def _estimate(model: Model, held: HeldOut | None, roster: Roster) -> dict[str, Any] | None:
    task, found = model.meaning, None
    if held is not None:
        decisions = task.decided(held.z, model.calibration)
        found = estimate_of(task, decisions, held.targets, roster.groups[held.rows], held.method)
    if found is None:
        warn("there is no estimate, because too few images or groups are new to the model; give --val")
    return found


def _test_decisions(model: Model, config: Config, images: np.ndarray) -> np.ndarray:
    """Where rounded features may have turned a close call, the model makes it again, as `predict` would."""
    if not config.transfer.exact_head:
        return model.decisions(images)
    task, z = model.meaning, scores_of(config, model, images)
    decisions = task.decided(z, model.calibration)
    margins = task.margins(z, model.calibration)
    if not config.hardware.bfloat16 or np.isinf(margins).all():
        return decisions
    rounding = np.abs(np.concatenate(list(model.score_blocks(images[:_COMPARED]))) - z[:_COMPARED]).max()
    if len(close := np.flatnonzero(margins < _CLOSE * rounding)):
        doubtful = collected((len(close), *images.shape[1:]), images.dtype, in_blocks(images, close))
        decisions[close] = model.decisions(doubtful)
    return decisions


def _test_figures(
    task: Task, decisions: np.ndarray, targets: np.ndarray, copies: np.ndarray
) -> dict[str, Any]:
    """Copies of training images tell nothing of new ones, so they are counted apart."""
    unseen = {} if copies.all() else task.figures(decisions[~copies], targets[~copies])
    figures = {f"test_{name}": value for name, value in unseen.items()} | {"test_copies": int(copies.sum())}
    if copies.any():
        first = task.metrics[0].name
        figures[f"test_{first}_with_copies"] = task.figures(decisions, targets)[first]
    return figures


def finish(problem: Problem, outcome: Outcome, keeper: Keeper) -> Model:
    last, task = outcome.last, outcome.loop.evaluation.task
    config, model = outcome.loop.config, problem.trained(last.logbook.best)
    tested: dict[str, Any] = {"estimate": None} if config.learning.estimate else {}
    if scores_unseen(config) and problem.roster and not last.status.failed:
        model, held = _held_out(model, problem, outcome, keeper)
        if config.learning.estimate:
            tested["estimate"] = _estimate(model, held, problem.roster)
            keeper.save_held_out(held, model)
    if problem.test is not None:
        images, targets = problem.test
        decisions = _test_decisions(model, config, images)
        tested |= _test_figures(task, decisions, targets, model.copies(images))
        if last.logbook.history and not last.status.failed:
            outcome = outcome.doubting_part("test", (decisions, targets))
    model = dataclasses.replace(
        model, result=keeper.result(outcome, tested), history=list(last.logbook.history)
    )
    keeper.conclude(outcome, model)
    keeper.request.save_copy(model)
    return model
