"""simpleNN's log lines."""

from collections.abc import Callable

from simplenn_jax.solvers.newton import NewtonCG
from simplenn_jax.solvers.solver import Record
from simplenn_jax.training.logbook import Snapshot
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.watchers import Watcher

# The log's name for each key of a record.
_NEWTON = {"f": "f", "grad_norm": "|g|", "alpha": "alpha", "ratio": "ratio", "lambda": "lambda"}
_NEWTON |= {"cg_steps": "#CG", "actred": "actred", "prered": "prered"}
_OTHERS = {"f": "f", "lambda": "lambda", "seconds": "seconds"}


class Log(Watcher):
    """With `matlab`, an epoch's line is simpleNN's; otherwise it gives the exact f and the time."""

    def __init__(self, write: Callable[[str], None], matlab: bool = False) -> None:
        self._write = write
        self._matlab = matlab

    def _line(self, loop: Loop, record: Record) -> str:
        names = {"batch_loss": "loss/batch_size"} if self._matlab else _OTHERS
        names = _NEWTON if isinstance(loop.solver, NewtonCG) else names
        validated = f"val_{loop.evaluation.task.metrics[0].name}"
        names = names | {validated: validated.replace("accuracy", "acc")}
        figures = (f"{name}: {record[key]:g}" for key, name in names.items() if record.get(key) is not None)
        return f"{record['iteration']}-{loop.solver.unit.removesuffix('ation')} {' '.join(figures)}"

    def seen(self, loop: Loop, now: Snapshot) -> None:
        if now.record is not None:
            self._write(self._line(loop, now.record))
        elif isinstance(loop.solver, NewtonCG) and now.steps == 0:
            self._write(f"initial f: {float(now.state.f):g}")

    def ended(self, loop: Loop, last: Snapshot) -> None:
        if isinstance(loop.solver, NewtonCG):
            self._write(f"total_#CG: {sum(record.get('cg_steps', 0) for record in last.logbook.history)}")
