"""Figures of training histories."""

import os
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from simplenn_jax.base.errors import InputError, naming, notice
from simplenn_jax.config.groups import Learning
from simplenn_jax.store.figures import literal, new_figure, save_figure
from simplenn_jax.store.files import CONFIG, METRICS, RESULT, SWEEP, read_if_there, read_metrics, trial_name
from simplenn_jax.tasks.task import Metric, task_named

_MOST_SETTINGS = 20


def metric_of(folder: Path) -> Metric:
    """The one that ranks this run."""
    settings = (read_if_there(folder, CONFIG) or {}).get("settings", {})
    return task_named(settings.get("task", Learning.task)).metrics[0]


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

    def rank(name: str) -> float:
        metric = metric_of(groups[name][0])
        results = [read_if_there(folder, RESULT) or {} for folder in groups[name]]
        return statistics.fmean(metric.rank(result.get(f"val_{metric.name}")) for result in results)

    best = sorted(groups, key=rank)[:_MOST_SETTINGS]
    return {name: folders for name, folders in groups.items() if name in best}


def _draw(runs: Mapping[str, Sequence[Path]], axes: tuple[str, ...]) -> Any:
    figure, panels = new_figure(len(axes), 2)
    curves = [(number, name, folder) for number, name in enumerate(runs) for folder in runs[name]]
    metric = metric_of(curves[0][2])
    for number, name, folder in curves:
        history = read_metrics(folder)
        checked = [record for record in history if record.get(f"val_{metric.name}") is not None]
        validated = [metric.factor * record[f"val_{metric.name}"] for record in checked]
        tested = (read_if_there(folder, RESULT) or {}).get(f"test_{metric.name}")
        style = {"color": f"C{number % 10}", "marker": ".", "linestyle": ("-", "--", ":")[number // 10 % 3]}
        label = literal(name) if folder == runs[name][0] else None
        for (objective, quality), x in zip(panels, axes, strict=True):
            objective.plot([r[x] for r in history], [r["f"] for r in history], label=label, **style)
            quality.plot([r[x] for r in checked], validated, **style)
            if history and tested is not None:
                quality.plot(history[-1][x], metric.factor * tested, color=style["color"], marker="*", ms=12)
    for (objective, quality), x in zip(panels, axes, strict=True):
        label = {"seconds": "training time (s)", "iteration": "iteration or epoch"}[x]
        positive = any(min(line.get_ydata(), default=0) > 0 for line in objective.lines)
        objective.set(xlabel=label, ylabel="objective f", yscale="log" if positive else "linear")
        quality.set(xlabel=label, ylabel=metric.label, xlim=objective.get_xlim())
        quality.set_title("line: validation; star: test", fontsize="small")
    if len(runs) > 1:
        entries = panels[0, 0].get_legend_handles_labels()
        figure.legend(*entries, loc="outside lower center", ncols=2, fontsize="small")
    return figure


def draw_run(folder: Path, out: Path) -> None:
    save_figure(_draw({folder.name: [folder]}, ("seconds",)), out)


def plot(*runs: str | os.PathLike[str], out: str | os.PathLike[str] = "runs.png") -> None:
    """Compare runs, or the trials of sweeps, in one figure: f and their metric, by time and by iteration."""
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
