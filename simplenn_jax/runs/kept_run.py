"""A loop from its start or checkpoint to its result, with its folder kept whole throughout."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from simplenn_jax.base.errors import InputError, naming, notice, warn
from simplenn_jax.base.trees import PyTree
from simplenn_jax.config.options import flag_values
from simplenn_jax.solvers.solver import Record
from simplenn_jax.solvers.status import Status
from simplenn_jax.store import checkpoint, files
from simplenn_jax.store.curves import draw_run
from simplenn_jax.store.record import changes_of_machine, changes_of_run, read_record
from simplenn_jax.store.storage import write_atomically, write_json
from simplenn_jax.trained.model import params_sha256
from simplenn_jax.training.hosts import from_leader, largest, leaders_bytes
from simplenn_jax.training.interrupts import Interrupts
from simplenn_jax.training.loop import Fit, Loop
from simplenn_jax.training.observers import Observer
from simplenn_jax.training.verdict import Measures


def recorded_config(out: Path | None, resume: bool) -> dict[str, Any] | None:
    """The config.json that a resumed run must agree with, if the run got as far as writing one."""
    if resume and out is None:
        raise InputError("resume needs the run's folder; give it with --out")
    return from_leader(lambda: read_record(out, files.CONFIG)) if resume and out else None


class KeptRun(Observer):
    """`recorded` is the config.json of the run that this one resumes. A subclass saves the model."""

    def __init__(self, loop: Loop, config: dict[str, Any], recorded: Mapping[str, Any] | None) -> None:
        self.loop, self.config, self._recorded = loop, config, recorded
        self.result: dict[str, Any] = {}
        self._folder: Path | None = None
        self._saved_best: Any = None
        self._next_save = 0.0
        leaders = from_leader(lambda: self.config)
        changes = changes_of_run(leaders, self.config)
        if largest(len(changes))[0]:
            raise InputError(
                f"the processes were not started alike: {'; '.join(changes) or 'see the others'}"
            )

    def complete(
        self,
        out: Path | None = None,
        resume: bool = False,
        observers: Sequence[Observer] = (),
        stop: threading.Event | None = None,
        last_step: float = math.inf,
    ) -> Fit:
        """After Ctrl-C, SIGTERM or `stop`, saves and raises KeyboardInterrupt."""
        if resume and self._recorded is not None:
            if changes := changes_of_run(self._recorded, self.config):
                raise InputError(f"{out}: cannot resume, because {'; '.join(changes)}")
            if changes := changes_of_machine(self._recorded, self.config):
                warn(f"the bits may differ from an unbroken run's, because {'; '.join(changes)}")
        interrupts = Interrupts(stop)
        with self._claimed(out, resume), interrupts.caught():
            self.settle([*observers, interrupts])
            self.config["settings"] |= flag_values(self.loop.solver)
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

    def save_start(self, folder: Path) -> None:
        """Write whatever else is needed to repeat the run."""

    def best_params(self) -> PyTree:
        return self.loop.logbook.best

    def save_best(self, folder: Path) -> None:
        raise NotImplementedError

    def after_training(self, interrupts: Sequence[Observer]) -> None:
        """Complete the model, once its weights are final."""

    def tested(self, fit: Fit) -> Measures | None:
        """The accuracies on test data, if there is any."""
        return None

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
            self.save_start(self._folder)
            files.write_metrics(self._folder, self.loop.logbook.history)
            (self._folder / files.RESULT).unlink(missing_ok=True)

    def _train(self, observers: list[Observer], last_step: float) -> Fit:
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
        if not fit.status.failed:
            self.after_training(observers[-1:])
        self._conclude(fit.status, fit.f, self.tested(fit))
        if self._folder is not None:
            draw_run(self._folder, self._folder / files.CURVES)
        return fit

    def _save_checkpoint(self) -> None:
        if self._folder is not None and self.loop.state is not None:
            write_atomically(self._folder / files.CHECKPOINT, checkpoint.dump(self.loop))

    def recorded(self, loop: Loop, record: Record) -> None:
        # The checkpoint holds the history and the best weights too, so the other files can follow it.
        self._save_checkpoint()
        if self._folder is not None:
            files.write_metrics(self._folder, loop.logbook.history)
            if (
                loop.logbook.best is not self._saved_best
                and (began := time.perf_counter()) >= self._next_save
            ):
                self.save_best(self._folder)
                spent = time.perf_counter() - began
                # A large model with quick records would spend most of its run on being saved.
                self._saved_best, self._next_save = loop.logbook.best, began + 20 * spent * (spent > 0.05)

    def _conclude(self, status: Status, f: float | None = None, tested: Measures | None = None) -> None:
        logbook, f = self.loop.logbook, self.loop.logbook.f if f is None else f
        best = logbook.history[logbook.best_iteration - 1] if logbook.best_iteration else {}
        self.result = {
            "status": str(status),
            "f": f if f is not None and math.isfinite(f) else None,
            "best_iteration": logbook.best_iteration,
            "val_accuracy": best.get("val_accuracy"),
            "test_accuracy": tested and tested.accuracy,
            "val_balanced_accuracy": best.get("val_balanced_accuracy"),
            "test_balanced_accuracy": tested and tested.balanced,
            "seconds": logbook.seconds,
            "compile_seconds": self.loop.compile_seconds,
            "iterations": len(logbook.history),
            "steps": 0 if self.loop.state is None else self.loop.steps,
            "params_sha256": params_sha256(self.best_params()),
            "warnings": self.loop.doubts,
            "settings": self.config["settings"],
        }
        if self._folder is not None:
            try:
                files.write_metrics(self._folder, logbook.history)
                self.save_best(self._folder)
            finally:
                write_json(self._folder / files.RESULT, self.result)
