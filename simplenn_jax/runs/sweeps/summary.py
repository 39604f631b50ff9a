"""A sweep's trials summed up over seeds, as a table and a figure."""

import collections
import statistics
from pathlib import Path
from typing import Any

from simplenn_jax.runs.sweeps.figure import summary_figure
from simplenn_jax.solvers.status import Status
from simplenn_jax.store.csv_text import write_csv
from simplenn_jax.store.figures import save_figure
from simplenn_jax.tasks.task import Metric


def measures(metric: Metric) -> tuple[str, ...]:
    return f"val_{metric.name}", f"test_{metric.name}", "f", "seconds"


def summarise(trials: list[dict[str, Any]], varied: list[str], metric: Metric) -> list[dict[str, Any]]:
    """A row a setting, best first: fewest failed seeds, then the mean of `metric` on validation data."""
    groups = collections.defaultdict(list)
    for trial in trials:
        groups[tuple(trial[name] for name in varied)].append(trial)
    rows = []
    for values, group in groups.items():
        good = [trial for trial in group if not Status(trial["status"]).failed]
        row = dict(zip(varied, values, strict=True)) | {"seeds": len(good), "failed": len(group) - len(good)}
        for measure in measures(metric):
            found = [trial[measure] for trial in good if trial[measure] is not None]
            row[f"{measure}_mean"] = statistics.fmean(found) if found else None
            row[f"{measure}_std"] = statistics.stdev(found) if len(found) > 1 else None
        rows.append(row)
    rows.sort(key=lambda row: (row["failed"], metric.rank(row[f"val_{metric.name}_mean"])))
    return [{"rank": rank} | row for rank, row in enumerate(rows, 1)]


def write_summary(
    out: Path, trials: list[dict[str, Any]], rows: list[dict[str, Any]], varied: list[str], metric: Metric
) -> None:
    for name, table in (("trials.csv", trials), ("summary.csv", rows)):
        write_csv(out / name, list(table[0]), [list(row.values()) for row in table])
    save_figure(summary_figure(rows, varied, metric), out / "summary.png")
