"""One training run from start or checkpoint to its result, with its folder kept whole throughout."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from simplenn_jax.base.errors import InputError, naming, notice, warn
from simplenn_jax.runs.classifier import Model, params_sha256, scores_in_chunks, top_k_accuracy
from simplenn_jax.runs.folder import files
from simplenn_jax.runs.folder.curves import draw_run
from simplenn_jax.runs.folder.record import changes_of_machine, changes_of_run, read_record
from simplenn_jax.runs.formats import checkpoint
from simplenn_jax.runs.formats.storage import write_atomically, write_json
from simplenn_jax.runs.job import Job
from simplenn_jax.runs.prepare import prepare
from simplenn_jax.solvers.solver import Record
from simplenn_jax.solvers.status import Status
from simplenn_jax.training.hosts import from_leader, largest, leaders_bytes
from simplenn_jax.training.interrupts import Interrupts
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.observers import Observer
from simplenn_jax.training.verdict import commonest_share, on_other_data


def recorded_config(out: Path | None, resume: bool) -> dict[str, Any] | None:
    """The config.json that a resumed run must agree with, if the run got as far as writing one."""
    if resume and out is None:
        raise InputError("resume needs the run's folder; give it with --out")
    return from_leader(lambda: read_record(out, files.CONFIG)) if resume and out else None


class Run(Observer):
    """Building one checks everything and compiles nothing; `execute` trains."""

    def __init__(self, job: Job, recorded: Mapping[str, Any] | None = None) -> None:
        self._float64, self._init, self._recorded = job.settings.float64, job.init, recorded
        with jax.enable_x64(self._float64):
            self.loop, self._classifier, self._test, self.config, self.fitting_seconds = prepare(
                job, recorded
            )
        self._folder: Path | None = None
        self._saved_best: Any = None
        leaders = from_leader(lambda: self.config)
        changes = changes_of_run(leaders, self.config)
        if largest(len(changes))[0]:
            raise InputError(
                f"the processes were not started alike: {'; '.join(changes) or 'see the others'}"
            )

    def execute(
        self,
        out: Path | None = None,
        resume: bool = False,
        observers: Sequence[Observer] = (),
        stop: threading.Event | None = None,
        last_step: float = math.inf,
    ) -> Model:
        """After Ctrl-C, SIGTERM or `stop`, saves and raises KeyboardInterrupt."""
        if resume and self._recorded is not None:
            if changes := changes_of_run(self._recorded, self.config):
                raise InputError(f"{out}: cannot resume, because {'; '.join(changes)}")
            if changes := changes_of_machine(self._recorded, self.config):
                warn(f"the bits may differ from an unbroken run's, because {'; '.join(changes)}")
        interrupts = Interrupts(stop)
        with jax.enable_x64(self._float64), self._claimed(out, resume), interrupts.caught():
            self.settle([*observers, interrupts])
            self.config["settings"] |= self.loop.settings.flags() | {"devices": self.loop.mesh.size}
            self._open(resume)
            try:
                return self._train([self, *observers, interrupts], last_step)
            except BaseException as error:
                exhausted = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
                status = Status.OUT_OF_MEMORY if exhausted else Status.FAILED
                with contextlib.suppress(OSError):  # The disk may be the cause.
                    self._conclude(Status.INTERRUPTED if isinstance(error, KeyboardInterrupt) else status)
                if exhausted:
                    raise MemoryError(status.message) from error
                raise

    def settle(self, observers: Sequence[Observer]) -> None:
        """Make any choice that needs the machine itself. The folder is claimed, and still empty."""

    @contextlib.contextmanager
    def _claimed(self, out: Path | None, resume: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:

            def claim() -> None:
                if out is not None:
                    stack.callback(files.claim(out, files.CONFIG if resume else None).release)
                    self._folder = out

            from_leader(claim)
            yield

    def _open(self, resume: bool) -> None:
        saved = self._folder and self._folder / files.CHECKPOINT
        content = leaders_bytes(saved.read_bytes() if saved and saved.exists() else b"")
        if content:
            with naming(saved):
                checkpoint.restore(self.loop, content)
            done = self.loop.iteration
            if done > self.loop.settings.limit:
                raise InputError(
                    f"cannot resume to a limit of {self.loop.settings.limit}: {done} are already done"
                )
            notice(f"resuming after {done} iterations or epochs")
        elif resume:
            notice("there is no checkpoint to resume from, so the run starts at its beginning")
        if self._folder is not None:
            write_json(self._folder / files.CONFIG, self.config)
            if self._init is not None:
                self._init.save(self._folder / files.INITIAL)
            files.write_metrics(self._folder, self.loop.logbook.history)
            (self._folder / files.RESULT).unlink(missing_ok=True)

    def _train(self, observers: list[Observer], last_step: float) -> Model:
        try:
            status = self.loop.run(observers, last_step)
        except KeyboardInterrupt:
            status = Status.INTERRUPTED
        if not status.failed:
            self._save_checkpoint()
        if status == Status.INTERRUPTED:
            raise KeyboardInterrupt
        # A record of part of an epoch stays out of the checkpoint: a longer run would not have it.
        fit = self.loop.finish(status, observers[1:])
        accuracy = None
        if self._test is not None:
            model, (images, indices) = self._best(), self._test
            accuracy = top_k_accuracy(
                scores_in_chunks(model.net, model.params, images, model.preprocessing, mirror=model.mirror),
                indices,
            )
            if fit.history and not fit.status.failed:
                self.loop.add_doubt(on_other_data("test", accuracy, commonest_share(indices), len(indices)))
        model = self._conclude(fit.status, fit.f, accuracy)
        if self._folder is not None:
            draw_run(self._folder, self._folder / files.CURVES)
        return model

    def _best(self) -> Model:
        return dataclasses.replace(self._classifier, params=self.loop.logbook.best)

    def _save_checkpoint(self) -> None:
        if self._folder is not None and self.loop.state is not None:
            write_atomically(self._folder / files.CHECKPOINT, checkpoint.dump(self.loop))

    def recorded(self, loop: Loop, record: Record) -> None:
        # The checkpoint holds the history and the best weights too, so the other files can follow it.
        self._save_checkpoint()
        if self._folder is not None:
            files.write_metrics(self._folder, loop.logbook.history)
            if loop.logbook.best is not self._saved_best:
                self._best().save(self._folder / files.MODEL)
                self._saved_best = loop.logbook.best

    def _conclude(self, status: Status, f: float | None = None, test_accuracy: float | None = None) -> Model:
        logbook, f = self.loop.logbook, self.loop.logbook.f if f is None else f
        result = {
            "status": str(status),
            "f": f if f is not None and math.isfinite(f) else None,
            "best_iteration": logbook.best_iteration,
            "val_accuracy": logbook.merit,
            "test_accuracy": test_accuracy,
            "seconds": logbook.seconds,
            "compile_seconds": self.loop.compile_seconds,
            "iterations": len(logbook.history),
            "steps": 0 if self.loop.state is None else self.loop.steps,
            "params_sha256": params_sha256(logbook.best),
            "warnings": self.loop.doubts,
            "settings": self.config["settings"],
        }
        model = dataclasses.replace(self._best(), result=result, history=logbook.history)
        if self._folder is not None:
            try:
                files.write_metrics(self._folder, logbook.history)
                model.save(self._folder / files.MODEL)
            finally:
                write_json(self._folder / files.RESULT, result)
        return model
