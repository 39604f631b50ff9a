"""simpleNN's log lines."""

from collections.abc import Callable

from simplenn_jax.solvers.solver import Record
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.observers import Observer


class Log(Observer):
    """With `matlab`, an epoch's line is simpleNN's; otherwise it gives the exact f and the time."""

    def __init__(self, write: Callable[[str], None], matlab: bool = False) -> None:
        self._write, self._matlab = write, matlab

    def begun(self, loop: Loop) -> None:
        for line in loop.solver.first_lines(loop.state) if loop.steps == 0 else ():
            self._write(line)

    def recorded(self, loop: Loop, record: Record) -> None:
        fields = loop.solver.logged(record)
        if self._matlab and "batch_loss" in record:
            fields = {"loss/batch_size": record["batch_loss"]}
        if record["val_accuracy"] is not None:
            fields["val_acc"] = record["val_accuracy"]
        unit, figures = loop.solver.unit.removesuffix("ation"), (f"{k}: {v:g}" for k, v in fields.items())
        self._write(f"{record['iteration']}-{unit} {' '.join(figures)}")

    def ended(self, loop: Loop) -> None:
        for line in loop.solver.last_lines(loop.logbook.history):
            self._write(line)
