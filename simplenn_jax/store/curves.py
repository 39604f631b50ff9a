"""Figures of training histories."""

import io
import os
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from simplenn_jax.base.errors import InputError, check_choice, naming, notice
from simplenn_jax.store.files import METRICS, RESULT, SWEEP, read_if_there, read_metrics, trial_name
from simplenn_jax.store.storage import write_atomically

_MOST_SETTINGS = 20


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


def settings_text(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {str(value)[-30:]}" for name, value in settings.items())


def _trials(sweep: Path) -> dict[Path, str]:
    """Each trial's folder, with the settings in which it differs from others, apart from the seed."""
    trials = (read_if_there(sweep, SWEEP) or {}).get("trials", [])
    names = dict.fromkeys(name for flags in trials for name in flags if name != "seed")
    varied = [name for name in names if any(flags.get(name) != trials[0].get(name) for flags in trials)]
    return {
        sweep / trial_name(number): settings_text({name: flags.get(name) for name in varied})
        for number, flags in enumerate(trials)
    }


def _named(path: Path) -> dict[str, list[Path]]:
    """The runs that `path` stands for, by their name in the legend. The seeds of a setting share one."""
    if not (trials := _trials(path)):
        settings = _trials(path.parent).get(path)
        return {f"{path}: {settings}" if settings else str(path): [path]}
    groups: dict[str, list[Path]] = {}
    for folder, settings in trials.items():
        if (folder / METRICS).exists():
            groups.setdefault(settings or str(path), []).append(folder)
    if not groups:
        raise InputError(f"{path}: no trial of this sweep has a record yet")
    if len(groups) <= _MOST_SETTINGS:
        return groups
    notice(f"{path} has {len(groups)} settings; the {_MOST_SETTINGS} that validate best are drawn")

    def accuracy(name: str) -> float:
        results = [read_if_there(folder, RESULT) or {} for folder in groups[name]]
        return statistics.fmean(result.get("val_accuracy") or 0 for result in results)

    best = sorted(groups, key=accuracy)[-_MOST_SETTINGS:]
    return {name: folders for name, folders in groups.items() if name in best}


def _draw(runs: Mapping[str, Sequence[Path]], axes: tuple[str, ...]) -> Any:
    figure, panels = new_figure(len(axes), 2)
    curves = [(number, name, folder) for number, name in enumerate(runs) for folder in runs[name]]
    for number, name, folder in curves:
        history, result = read_metrics(folder), read_if_there(folder, RESULT) or {}
        checked = [record for record in history if record["val_accuracy"] is not None]
        style = {"color": f"C{number % 10}", "marker": ".", "linestyle": ("-", "--", ":")[number // 10 % 3]}
        label = literal(name) if folder == runs[name][0] else None
        for (objective, accuracy), x in zip(panels, axes, strict=True):
            objective.plot([r[x] for r in history], [r["f"] for r in history], label=label, **style)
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
        entries = panels[0, 0].get_legend_handles_labels()
        figure.legend(*entries, loc="outside lower center", ncols=2, fontsize="small")
    return figure


def draw_run(folder: Path, out: Path) -> None:
    save_figure(_draw({folder.name: [folder]}, ("seconds",)), out)


def plot(*runs: str | os.PathLike[str], out: str | os.PathLike[str] = "runs.png") -> None:
    """Compare runs, or the trials of sweeps, in one figure: f and accuracy, by time and by iteration."""
    if not runs:
        raise InputError("name one run folder or more")
    named = {
        name if len(runs) == 1 or name.startswith(str(run)) else f"{run}: {name}": folders
        for run in map(Path, runs)
        for name, folders in _named(run).items()
    }
    figure = _draw(named, ("seconds", "iteration"))
    with naming(out):
        save_figure(figure, out)
