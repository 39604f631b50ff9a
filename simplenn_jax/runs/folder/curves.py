"""Figures of training histories."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from simplenn_jax.base.errors import InputError, check_choice, naming
from simplenn_jax.runs.folder.files import RESULT, read_if_there, read_metrics
from simplenn_jax.runs.formats.storage import write_atomically


def literal(text: object) -> str:
    """Text that matplotlib shows as it is, and neither reads as mathematics nor hides from a legend."""
    shown = str(text).replace("$", r"\$")
    return f" {shown}" if shown.startswith("_") else shown


def new_figure(rows: int, columns: int, width: float = 4.6, height: float = 3.3) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure((width * columns, height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def save_figure(figure: Any, path: str | os.PathLike[str]) -> None:
    kind, content = Path(path).suffix.lower(), io.BytesIO()
    check_choice("kind of figure", kind, (".png", ".svg", ".pdf", ".jpg"))
    figure.savefig(content, format=kind[1:], dpi=110)
    write_atomically(path, content.getvalue())


def _draw(runs: Mapping[str, Path], axes: tuple[str, ...]) -> Any:
    figure, panels = new_figure(len(axes), 2)
    for number, (name, folder) in enumerate(runs.items()):
        history, result = read_metrics(folder), read_if_there(folder, RESULT) or {}
        checked = [record for record in history if record["val_accuracy"] is not None]
        style = {"color": f"C{number % 10}", "marker": "."}
        for (objective, accuracy), x in zip(panels, axes, strict=True):
            objective.plot([r[x] for r in history], [r["f"] for r in history], label=literal(name), **style)
            accuracy.plot([r[x] for r in checked], [100 * r["val_accuracy"] for r in checked], **style)
            if history and result.get("test_accuracy") is not None:
                accuracy.plot(
                    history[-1][x], 100 * result["test_accuracy"], color=style["color"], marker="*", ms=12
                )
    for (objective, accuracy), x in zip(panels, axes, strict=True):
        label = {"seconds": "training time (s)", "iteration": "iteration or epoch"}[x]
        positive = any(min(line.get_ydata(), default=0) > 0 for line in objective.lines)
        objective.set(xlabel=label, ylabel="objective f", yscale="log" if positive else "linear")
        accuracy.set(xlabel=label, ylabel="accuracy (%)", xlim=objective.get_xlim())
        accuracy.set_title("line: validation; star: test", fontsize="small")
    if len(runs) > 1:
        panels[0, 0].legend(fontsize="small")
    return figure


def draw_run(folder: Path, out: Path) -> None:
    save_figure(_draw({folder.name: folder}, ("seconds",)), out)


def plot(*runs: str | os.PathLike[str], out: str | os.PathLike[str] = "runs.png") -> None:
    """Compare run folders in one figure: f and accuracy, by time and by iteration."""
    if not runs:
        raise InputError("name one run folder or more")
    figure = _draw({str(run): Path(run) for run in runs}, ("seconds", "iteration"))
    with naming(out):
        save_figure(figure, out)
