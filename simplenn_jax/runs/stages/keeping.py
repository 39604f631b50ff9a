"""A run's folder, kept whole from before the first step to the result."""

import math
import time
from pathlib import Path
from typing import Any

from simplenn_jax.base.trees import PyTree, by_path
from simplenn_jax.models.network import freezing
from simplenn_jax.models.network.layer import Held
from simplenn_jax.runs.request import Request
from simplenn_jax.runs.stages.resolve import Problem
from simplenn_jax.store import checkpoint, files
from simplenn_jax.store.curves import draw_run
from simplenn_jax.store.held_out import HeldOut, write_held_out
from simplenn_jax.store.record import describe_run, run_settings
from simplenn_jax.store.storage import pack, write_atomically, write_json
from simplenn_jax.trained.model import Model, params_sha256
from simplenn_jax.training.interrupts import Interrupts
from simplenn_jax.training.logbook import Snapshot
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.verdict import Outcome
from simplenn_jax.training.watchers import Watcher

# A checkpoint holds the whole history. Beyond so many records, one is written at most this often.
_EVERY_RECORD, _CHECKPOINT_SECONDS = 100, 2.0


class Keeper(Watcher):
    """It writes nothing without a `folder`, which only process 0 has."""

    def __init__(self, problem: Problem, request: Request, folder: Path | None, revised: list[str]) -> None:
        self.request = request
        self.interrupts = Interrupts(request.stop)
        self.latest = problem.loop.unbegun()
        self.loop = problem.loop
        self.problem = problem
        self._folder = folder
        self._revised = revised
        self._saved: PyTree = None
        self._next_save = 0.0
        self._next_checkpoint = 0.0

    def _record(self, loop: Loop) -> dict[str, Any]:
        return describe_run(loop, self.problem.description) | {"revised": self._revised}

    def begin(self, loop: Loop) -> None:
        """Write all that a resume needs. The record comes after the model that it refers to."""
        self.loop = loop
        if self._folder is not None:
            if self.problem.init is not None and not (self._folder / files.CONFIG).exists():
                self.problem.init.save(self._folder / files.INITIAL)
            write_json(self._folder / files.CONFIG, self._record(loop))
            files.write_metrics(self._folder, self.latest.logbook.history)
            for name in (files.RESULT, files.HELD_OUT, files.HELD_OUT_SCORES):
                (self._folder / name).unlink(missing_ok=True)

    def save_checkpoint(self, now: Snapshot) -> None:
        if self._folder is not None and now.state is not None:
            write_atomically(
                self._folder / files.CHECKPOINT, checkpoint.dump(now, self.problem.initial_weights)
            )

    def save_held_out(self, held: HeldOut | None, model: Model) -> None:
        if self._folder is not None and held is not None and self.problem.roster is not None:
            write_held_out(self._folder, held, self.problem.roster.names, model.meaning, model.calibration)

    def _thin_initial(self, folder: Path, model: Model) -> None:
        """Frozen weights are the same in every model that the run saves, so one file holds them."""
        layers = freezing.frozen(model.net, self.loop.config.transfer.freeze).layers
        held = [
            weights if isinstance(layer, Held) else ()
            for layer, weights in zip(layers, model.params, strict=True)
        ]
        if self.problem.init is not None and (beside := by_path({"params": tuple(held)})):
            write_atomically(folder / files.INITIAL, self.problem.init.packed(beside))

    def _save_weights(self, folder: Path, params: PyTree, model: Model | None = None) -> None:
        if self.problem.model is None:
            write_atomically(folder / files.PARAMS, pack("set of weights", by_path({"params": params}), {}))
        else:
            (model or self.problem.trained(params)).save(folder / files.MODEL)

    def seen(self, loop: Loop, now: Snapshot) -> None:
        self.latest = now
        if now.record is None or self._folder is None:
            return
        if len(now.logbook.history) > _EVERY_RECORD and time.perf_counter() < self._next_checkpoint:
            return
        self._next_checkpoint = time.perf_counter() + _CHECKPOINT_SECONDS
        # The checkpoint holds the history and the best weights too, so the other files can follow it.
        self.save_checkpoint(now)
        files.write_metrics(self._folder, now.logbook.history)
        if now.logbook.best is not self._saved and (began := time.perf_counter()) >= self._next_save:
            self._save_weights(self._folder, now.logbook.best)
            self._saved = now.logbook.best
            # A large model with quick records would spend most of its run on being saved.
            spent = time.perf_counter() - began
            self._next_save = began + 20 * spent * (spent > 0.05)

    def result(self, outcome: Outcome, tested: dict[str, Any]) -> dict[str, Any]:
        """The content of result.json."""
        logbook, metrics = outcome.last.logbook, outcome.loop.evaluation.task.metrics
        best = logbook.history[logbook.best_iteration - 1] if logbook.best_iteration else {}
        best = (outcome.start or {}) if logbook.best_iteration == 0 else best
        params = logbook.best if self.problem.model is None else self.problem.trained(logbook.best).params
        return {
            "status": str(outcome.last.status),
            "f": logbook.f if logbook.f is not None and math.isfinite(logbook.f) else None,
            "best_iteration": logbook.best_iteration,
            **{f"val_{metric.name}": best.get(f"val_{metric.name}") for metric in metrics},
            **{f"test_{metric.name}": None for metric in metrics},
            **tested,
            "seconds": logbook.seconds,
            "compile_seconds": outcome.compile_seconds,
            "iterations": len(logbook.history),
            "steps": outcome.last.steps,
            "params_sha256": params_sha256(params),
            "warnings": [outcome.doubt] if outcome.doubt else [],
            "start": outcome.start,
            "settings": run_settings(outcome.loop, self.problem.description),
        }

    def conclude(self, outcome: Outcome, model: Model | None = None) -> None:
        if self._folder is None:
            return
        try:
            files.write_metrics(self._folder, outcome.last.logbook.history)
            self._save_weights(self._folder, outcome.last.logbook.best, model)
        finally:
            write_json(self._folder / files.RESULT, model.result if model else self.result(outcome, {}))
        if model is not None:
            self._thin_initial(self._folder, model)
        if not outcome.last.status.is_unfinished:
            draw_run(self._folder, self._folder / files.CURVES)
