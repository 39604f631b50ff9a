"""A classifier's training run."""

import dataclasses
import math
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from simplenn_jax.base.errors import warn
from simplenn_jax.base.trees import PyTree
from simplenn_jax.runs.job import Job
from simplenn_jax.runs.kept_run import KeptRun
from simplenn_jax.runs.prepare import prepare
from simplenn_jax.runs.unseen import unseen_scores
from simplenn_jax.store import files
from simplenn_jax.tasks.calibration import fitted_calibration
from simplenn_jax.trained.model import Model, scores_in_chunks
from simplenn_jax.training.loop import Fit
from simplenn_jax.training.observers import Observer
from simplenn_jax.training.verdict import Measures, measures_of, on_other_data


class Run(KeptRun):
    """Building one checks everything and compiles nothing; `execute` trains."""

    def __init__(self, job: Job, recorded: Mapping[str, Any] | None = None) -> None:
        self._float64, self._init = job.settings.float64, job.init
        with jax.enable_x64(self._float64):
            loop, self._classifier, self._test, config, self.fitting_seconds, self._start = prepare(
                job, recorded
            )
        super().__init__(loop, config, recorded)

    def execute(
        self,
        out: Path | None = None,
        resume: bool = False,
        observers: Sequence[Observer] = (),
        stop: threading.Event | None = None,
        last_step: float = math.inf,
    ) -> Model:
        with jax.enable_x64(self._float64):
            fit = self.complete(out, resume, observers, stop, last_step)
        return dataclasses.replace(self._best(), result=self.result, history=fit.history)

    def _best(self) -> Model:
        return dataclasses.replace(
            self._classifier, params=(*self._classifier.params, *self.loop.logbook.best)
        )

    def save_start(self, folder: Path) -> None:
        if self._init is not None:
            self._init.save(folder / files.INITIAL)

    def best_params(self) -> PyTree:
        return self._best().params

    def save_best(self, folder: Path) -> None:
        self._best().save(folder / files.MODEL)

    def after_training(self, interrupts: Sequence[Observer]) -> None:
        if self.loop.settings.calibrate:
            preprocessing = None if self.loop.data.scaling is None else self._classifier.preprocessing
            z, indices = unseen_scores(self.loop, preprocessing, self._start, interrupts)
            if not (indices >= 0).any() or not np.isfinite(z).all():
                warn("the probabilities are not calibrated, because no unseen image could be scored")
                return
            self._classifier = dataclasses.replace(
                self._classifier, calibration=fitted_calibration(z, indices)
            )

    def tested(self, fit: Fit) -> Measures | None:
        if self._test is None:
            return None
        model, (images, indices) = self._best(), self._test
        z = scores_in_chunks(model.net, model.params, images, model.preprocessing, mirror=model.mirror)
        found = measures_of(z.argmax(1), indices)
        if fit.history and not fit.status.failed:
            self.loop.add_doubt(on_other_data("test", self.loop.as_weighted(found), len(indices)))
        return found
