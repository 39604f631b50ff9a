"""How a door is asked to run: where the run is kept, and who watches it."""

import dataclasses
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from simplenn_jax.base.errors import InputError, naming
from simplenn_jax.base.written import kind_of_model_file
from simplenn_jax.config.config import Flags
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.data.load import load_dataset
from simplenn_jax.runs.surroundings import surroundings
from simplenn_jax.solvers.solver import Record
from simplenn_jax.store import files
from simplenn_jax.store.outputs import check_output, with_folder
from simplenn_jax.store.record import Recorded, read_recorded
from simplenn_jax.store.tensorboard import TensorBoard
from simplenn_jax.trained.model import Model
from simplenn_jax.training.hosts import from_leader, is_leader
from simplenn_jax.training.loop import Timer, run_timed
from simplenn_jax.training.watchers import Callback, Watcher


@dataclasses.dataclass(frozen=True)
class Request:
    """None of it changes what a step does."""

    out: Path | None = None
    resume: bool = False
    watchers: Sequence[Watcher] = ()
    timer: Timer = run_timed  # It runs each program whose time counts as training.
    stop: threading.Event | None = None  # Setting it interrupts the run.
    read: Callable[..., Dataset] = load_dataset
    model_file: Path | None = None  # A further place for the model.
    overwrite: bool = False
    repeats: Path | None = None  # A finished run, whose steps take the place of the clock.

    @staticmethod
    def from_python(
        out: str | os.PathLike[str] | None,
        resume: bool,
        callback: Callable[[Record], Any] | None,
        tensorboard: bool = False,
    ) -> "Request":
        folder = None if out is None else Path(out)
        watchers = [
            *([TensorBoard(folder)] if tensorboard else []),
            *([Callback(callback)] if callback else []),
        ]
        around, repeats = surroundings(), None
        if folder and around.repeats and folder.is_relative_to(around.repeats[0]):
            repeats = around.repeats[1] / folder.relative_to(around.repeats[0])
        return Request(folder, resume, watchers, stop=around.stop, repeats=repeats)

    def check_model_file(self, inputs: Sequence[Any]) -> None:
        if file := self.model_file:
            from_leader(
                lambda: check_output(file, kind_of_model_file(file), inputs, self.overwrite, self.out)
            )

    def recorded(self, given: Flags) -> Recorded | None:
        """The run to go on with, if any. Every door asks this first, so that a refusal comes at once."""
        self.check_model_file(
            [given.get(name) for name in ("data", "val", "test", "net", "init", "pretrained")]
        )
        if (out := self.out) is None:
            if self.resume:
                raise InputError("resume needs the run's folder; give it with --out")
            return None
        with naming(out):
            from_leader(lambda: files.check_free(out, files.CONFIG if self.resume else None))
        recorded = read_recorded(out) if self.resume else None
        if self.resume and recorded is None and "data" not in given:
            raise InputError(f"{out}: it holds no run to resume; to start one, give its DATA")
        return recorded

    def save_copy(self, model: Model) -> None:
        if self.model_file is not None and is_leader():
            model.save(with_folder(self.model_file))
