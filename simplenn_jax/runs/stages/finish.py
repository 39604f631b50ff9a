"""From a run's `Outcome` to its `Model`: calibrated, tested and saved."""

import dataclasses
from typing import Any

import numpy as np

from simplenn_jax.base.errors import warn
from simplenn_jax.runs.stages.keeping import Keeper
from simplenn_jax.runs.stages.resolve import Problem
from simplenn_jax.runs.stages.unseen import unseen_scores
from simplenn_jax.tasks.task import Task
from simplenn_jax.trained.model import Model
from simplenn_jax.training.verdict import Outcome


def _calibrated(model: Model, problem: Problem, outcome: Outcome, keeper: Keeper) -> Model:
    preprocessing = None if outcome.loop.data.scaling is None else model.preprocessing
    z, targets = unseen_scores(outcome, preprocessing, problem.head, keeper.interrupts)
    calibration = model.meaning.calibration(z, targets) if np.isfinite(z).all() else None
    if calibration is None:
        warn("the probabilities are not calibrated, because no unseen image could be scored")
    return dataclasses.replace(model, calibration=calibration)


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
    model, tested = problem.trained(last.logbook.best), {}
    if outcome.loop.config.learning.calibrate and not last.status.failed:
        model = _calibrated(model, problem, outcome, keeper)
    if problem.test is not None:
        images, targets = problem.test
        decisions = np.concatenate([task.decisions(z) for z in model.score_blocks(images)])
        tested = _test_figures(task, decisions, targets, model.copies(images))
        if last.logbook.history and not last.status.failed:
            outcome = outcome.doubting_part("test", (decisions, targets))
    model = dataclasses.replace(
        model, result=keeper.result(outcome, tested), history=list(last.logbook.history)
    )
    keeper.conclude(outcome, model)
    keeper.request.save_copy(model)
    return model
