"""A sweep's figure: the ranking of its settings, and their metric against each number that was varied."""

import math
from typing import Any

from simplenn_jax.store.curves import settings_text
from simplenn_jax.store.figures import literal, new_figure
from simplenn_jax.tasks.task import Metric

Rows = list[dict[str, Any]]
_MOST_RANKED, _MOST_LINES, _PANEL_HEIGHT = 40, 10, 2.8


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _values(rows: Rows, metric: Metric) -> tuple[list[float], ...]:
    return tuple(
        [metric.factor * (row[f"{metric.name}_{part}"] or 0) for row in rows] for part in ("mean", "std")
    )


def _ranking(axis: Any, rows: Rows, varied: list[str], metric: Metric) -> None:
    means, spreads = _values(rows, metric)
    axis.errorbar(means, range(len(rows)), xerr=spreads, fmt="o", capsize=3)
    if means and max(means) > 100 * min(means) > 0:
        axis.set_xscale("log")
    names = [literal(settings_text({name: row[name] for name in varied})) for row in rows]
    axis.set_yticks(range(len(rows)), names)
    axis.set(xlabel=f"{literal(metric.label)}, mean and standard deviation over seeds", ylim=(len(rows), -1))


def _against(axis: Any, rows: Rows, name: str, varied: list[str], metric: Metric) -> None:
    """A line joins the settings that differ in `name` alone. Random draws have none, and are points."""
    rows, lines = sorted((row for row in rows if _is_number(row[name])), key=lambda row: row[name]), {}
    for row in rows:
        others = settings_text({other: row[other] for other in varied if other != name})
        lines.setdefault(others, []).append(row)
    joined = len(lines) <= _MOST_LINES and len(lines) < len(rows)
    for others, line in (lines if joined else {"": rows}).items():
        x, form = [row[name] for row in line], "o-" if joined else "o"
        axis.errorbar(x, *_values(line, metric), fmt=form, capsize=3, label=literal(others))
    wide = rows[-1][name] >= 10 * rows[0][name] > 0
    axis.set(xlabel=literal(name), xscale="log" if wide else "linear", ylabel=literal(metric.label))
    if joined and len(lines) > 1:
        axis.legend(fontsize="small")


def summary_figure(rows: Rows, varied: list[str], metric: Metric) -> Any:
    """`rows` are those of summary.csv, the best first."""
    rows = [row for row in rows if row[f"{metric.name}_mean"] is not None]
    numeric = [name for name in varied if len({row[name] for row in rows if _is_number(row[name])}) > 1]
    heights = [1.2 + 0.3 * len(rows[:_MOST_RANKED]), *[_PANEL_HEIGHT] * len(numeric)]
    figure, panels = new_figure(len(heights), 1, width=7.5, height=sum(heights) / len(heights))
    panels[0, 0].get_gridspec().set_height_ratios(heights)
    _ranking(panels[0, 0], rows[:_MOST_RANKED], varied, metric)
    for name, axis in zip(numeric, panels[1:, 0], strict=True):
        _against(axis, rows, name, varied, metric)
    return figure
