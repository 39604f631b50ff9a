"""simpleNN's log lines."""

from collections.abc import Callable

from simplenn_jax.runs.loop import Loop, Observer, Record

_NEWTON = {"|g|": "grad_norm", "alpha": "alpha", "ratio": "ratio", "lambda": "lambda", "#CG": "cg_steps"}
_NEWTON |= {"actred": "actred", "prered": "prered"}


class Log(Observer):
    """With `matlab`, an epoch's line is simpleNN's; otherwise it gives the exact f and the time."""

    def __init__(self, write: Callable[[str], None], matlab: bool = False) -> None:
        self._write, self._matlab = write, matlab

    def begun(self, loop: Loop) -> None:
        if loop.solver.name == "newton" and loop.steps == 0:
            self._write(f"initial f: {float(loop.state.f):g}")

    def recorded(self, loop: Loop, record: Record) -> None:
        if loop.solver.name == "newton":
            unit, fields = "iter", {"f": record["f"]} | {name: record[key] for name, key in _NEWTON.items()}
        elif self._matlab:
            unit, fields = "epoch", {"loss/batch_size": record["batch_loss"]}
        else:
            unit, fields = (
                "epoch",
                {name: record[name] for name in ("f", "lambda", "seconds") if name in record},
            )
        if record["val_accuracy"] is not None:
            fields["val_acc"] = record["val_accuracy"]
        self._write(
            f"{record['iteration']}-{unit} "
            + " ".join(f"{name}: {value:g}" for name, value in fields.items())
        )

    def ended(self, loop: Loop) -> None:
        if loop.solver.name == "newton":
            self._write(f"total_#CG: {sum(record['cg_steps'] for record in loop.memo.history)}")
