"""A run's records as TensorBoard scalars."""

from pathlib import Path

from simplenn_jax.base.errors import InputError
from simplenn_jax.solvers.solver import Record
from simplenn_jax.training.hosts import is_leader
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.observers import Observer


class TensorBoard(Observer):
    def __init__(self, run: Path | None) -> None:
        if run is None:
            raise InputError("tensorboard needs a run folder; give `out`")
        try:
            import tensorboardX
        except ImportError:
            raise InputError("TensorBoard scalars need a library; run: pip install tensorboardX") from None
        self._library, self._folder = tensorboardX, run / "tensorboard"

    def recorded(self, loop: Loop, record: Record) -> None:
        if not is_leader():
            return
        step = record["iteration"]
        # A file for each record is whole even if the run is killed, and a resumed run replaces no other.
        with self._library.SummaryWriter(str(self._folder), filename_suffix=f".{step:06}") as writer:
            for name, value in record.items():
                if value is not None and name not in ("iteration", "params_crc32"):
                    writer.add_scalar(name, value, step)
