"""A run's records as TensorBoard scalars."""

from pathlib import Path
from typing import Any

from simplenn_jax.base.errors import InputError
from simplenn_jax.solvers.solver import Record
from simplenn_jax.training.hosts import is_leader
from simplenn_jax.training.logbook import Snapshot
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.watchers import Watcher


class TensorBoard(Watcher):
    """It writes one file. A resumed run writes that anew, from the history of its checkpoint."""

    def __init__(self, run: Path | None) -> None:
        if run is None:
            raise InputError("tensorboard needs a run folder; give `out`")
        try:
            from tensorboardX import SummaryWriter
        except ImportError:
            raise InputError("TensorBoard scalars need a library; run: pip install tensorboardX") from None
        self._open = SummaryWriter
        self._folder = run / "tensorboard"
        self._writer: Any = None

    def _write(self, record: Record) -> None:
        for name, value in record.items():
            if value is not None and name not in ("iteration", "params_crc32"):
                self._writer.add_scalar(name, value, record["iteration"])
        self._writer.flush()

    def compiled(self, loop: Loop, first: Snapshot, seconds: float) -> None:
        if is_leader():
            for earlier in self._folder.glob("events.out.tfevents.*"):
                earlier.unlink()
            self._writer = self._open(str(self._folder), flush_secs=2)
            for record in first.logbook.history:
                self._write(record)

    def seen(self, loop: Loop, now: Snapshot) -> None:
        if self._writer and now.record:
            self._write(now.record)

    def ended(self, loop: Loop, last: Snapshot) -> None:
        if self._writer:
            self._writer.close()
