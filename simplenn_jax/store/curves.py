"""Figures of training histories."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from simplenn_jax.base.errors import InputError, check_choice, naming, notice
from simplenn_jax.store import files, migrations
from simplenn_jax.store.figures import literal, new_figure, save_figure
from simplenn_jax.tasks.task import Metric, metric_named

History = list[dict[str, Any]]
_MOST_SETTINGS, _MOST_MARKED = 20, 25
_AXES = {
    "seconds": "training time (s)",
    "steps": "steps",
    "passes": "passes over the data",
    "iteration": "iteration or epoch",
}


def value_text(value: Any) -> str:
    return (
        ""
        if value is None
        else ", ".join(map(value_text, value))
        if isinstance(value, list | tuple)
        else str(value)
    )


def settings_text(settings: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} {value_text(value)[-30:]}" for name, value in settings.items() if value is not None
    )


def _trials(sweep: Path) -> dict[Path, str]:
    """Each trial's folder, with the settings in which it differs from others, apart from the seed."""
    trials = (files.read_if_there(sweep, files.SWEEP) or {}).get("trials", [])
    names = dict.fromkeys(name for flags in trials for name in flags if name != "seed")
    varied = [name for name in names if any(flags.get(name) != trials[0].get(name) for flags in trials)]
    return {
        sweep / files.trial_name(number): settings_text({name: flags.get(name) for name in varied})
        for number, flags in enumerate(trials)
    }


def _named(path: Path) -> dict[str, list[Path]]:
    """The runs that `path` stands for, by their name in the legend. The seeds of a setting share one."""
    if not (trials := _trials(path)):
        settings = _trials(path.parent).get(path)
        return {f"{path}: {settings}" if settings else str(path): [path]}
    ranked = (files.read_if_there(path, files.SWEEP) or {}).get("ranked", [])
    groups: dict[str, list[Path]] = {}
    for folder in dict.fromkeys([*(path / name for names in ranked for name in names), *trials]):
        if folder in trials and (folder / files.METRICS).exists():
            groups.setdefault(trials[folder] or str(path), []).append(folder)
    if not groups:
        raise InputError(f"{path}: no trial of this sweep has a record yet")
    if len(groups) > _MOST_SETTINGS:
        notice(
            f"{path} has {len(groups)} settings; the {'best' if ranked else 'first'} {_MOST_SETTINGS} show"
        )
    return dict(itertools.islice(groups.items(), _MOST_SETTINGS))


def _history(folder: Path) -> History:
    """From the first weights on, once the run has ended."""
    start = (files.read_if_there(folder, files.RESULT) or {}).get("start")
    return [*([start] if start else []), *migrations.history(files.read_metrics(folder))]


def _curve(history: History, x: str, y: str) -> np.ndarray:
    return (
        np.array([(r[x], r[y]) for r in history if r.get(x) is not None and r.get(y) is not None])
        .reshape(-1, 2)
        .T
    )


def over_seeds(curves: Sequence[np.ndarray], is_log: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each curve at the places of all, in a row. One that has ended keeps its last value."""
    places = np.unique(np.concatenate([x for x, _ in curves]))
    places = places[places >= max(x[0] for x, _ in curves)]
    there, back = (np.log, np.exp) if is_log else (np.positive, np.positive)
    return places, np.array([back(np.interp(places, x, there(y))) for x, y in curves])


def _panel(axis: Any, histories: Mapping[str, list[History]], x: str, y: str) -> None:
    metric = metric_named(y) or Metric(y)
    curves = {
        name: [c for history in seeds if (c := _curve(history, x, y)).size]
        for name, seeds in histories.items()
    }
    values = np.concatenate([curve[1] for seeds in curves.values() for curve in seeds])
    is_log = not metric.is_share and values.max() > 20 * values.min() > 0
    for number, (name, seeds) in enumerate(curves.items()):
        style = {"color": f"C{number % 10}", "linestyle": ("-", "--", ":")[number // 10 % 3]}
        places, rows = over_seeds(seeds, is_log) if seeds else ([], np.zeros((1, 0)))
        rows = metric.factor * rows
        axis.plot(
            places,
            rows.mean(0),
            label=literal(name),
            marker="." if len(places) <= _MOST_MARKED else "",
            **style,
        )
        if len(rows) > 1:
            axis.fill_between(places, rows.min(0), rows.max(0), color=style["color"], alpha=0.2, linewidth=0)
    axis.set(
        xlabel=_AXES[x],
        ylabel="objective f" if y == "f" else literal(metric.label),
        yscale="log" if is_log else "linear",
    )
    axis.grid(alpha=0.3)
    if x in ("steps", "iteration"):
        axis.xaxis.get_major_locator().set_params(integer=True)


def _mark_tests(
    axis: Any, runs: Mapping[str, Sequence[Path]], histories: Mapping[str, list[History]], x: str, y: str
) -> None:
    """A star stands for the test part, where a validation curve ends."""
    name = y.replace("val_", "test_", 1)
    for number, (label, folders) in enumerate(runs.items() if name != y else ()):
        tested: list[Any] = [
            (files.read_if_there(folder, files.RESULT) or {}).get(name) for folder in folders
        ]
        ends: list[Any] = [history[-1].get(x) if history else None for history in histories[label]]
        if None not in (*tested, *ends):
            value = (metric_named(y) or Metric(y)).factor * np.mean(tested)
            axis.plot(max(ends), value, color=f"C{number % 10}", marker="*", ms=12)
            axis.set_title("line: validation; star: test", fontsize="small")


def _draw(
    runs: Mapping[str, Sequence[Path]], xs: Sequence[str], y: str | None, rank_by: str | None = None
) -> Any:
    histories = {name: list(map(_history, folders)) for name, folders in runs.items()}
    records = [record for seeds in histories.values() for history in seeds for record in history]
    recorded = list(
        dict.fromkeys(name for record in records for name, value in record.items() if value is not None)
    )
    if not records:
        raise InputError("no run has a record yet")
    if y is None:
        quality = [
            name
            for name in (rank_by, *(name for name in recorded if name.startswith("val_")))
            if name in recorded
        ]
        ys = list(dict.fromkeys(["f", *quality[:1]]))
    else:
        check_choice("recorded number", y, recorded)
        ys = [y]
    for x in xs:
        check_choice("recorded number", x, recorded)
    figure, panels = new_figure(len(xs), len(ys))
    for (row, x), (column, name) in itertools.product(enumerate(xs), enumerate(ys)):
        _panel(panels[row, column], histories, x, name)
        if y is None:
            _mark_tests(panels[row, column], runs, histories, x, name)
    if len(runs) > 1:
        entries = panels[0, 0].get_legend_handles_labels()
        columns = max(min(60 * len(ys) // (max(map(len, runs)) + 8), 3), 1)
        figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(runs) // columns))
        figure.legend(*entries, loc="outside lower center", ncols=columns, fontsize="small", frameon=False)
    return figure


def draw_run(folder: Path, out: Path) -> None:
    if files.read_metrics(folder):
        save_figure(_draw({folder.name: [folder]}, ["seconds"], None), out)


def plot(
    *runs: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    x: str | None = None,
    y: str | None = None,
) -> Any:
    """Compare runs, or the settings of sweeps, and give the matplotlib figure.

    A setting's line is the mean over its seeds, and its band runs from their lowest to their highest.

    Args:
        out: A .png, .svg or .pdf file. Without it, nothing is written.
        x: "seconds", "steps", "passes" over the data, or "iteration". By default it is the first, and
            without `y` the last too.
        y: Any number of the records. By default f, and the sweep's `rank_by` or the validation metric.
    """
    if not runs:
        raise InputError("name one run folder or more")
    check_choice("x", x, (*_AXES, None))
    named = {
        name if len(runs) == 1 or name.startswith(str(run)) else f"{run}: {name}": folders
        for run in map(Path, runs)
        for name, folders in _named(run).items()
    }
    rank_by = (files.read_if_there(runs[0], files.SWEEP) or {}).get("rank_by")
    figure = _draw(named, [x or "seconds"] if x or y else ["seconds", "iteration"], y, rank_by)
    if out is not None:
        with naming(out):
            Path(out).parent.mkdir(parents=True, exist_ok=True)
            save_figure(figure, out)
    return figure
