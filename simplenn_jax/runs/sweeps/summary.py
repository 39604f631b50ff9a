"""A sweep's trials summed up over seeds."""

import collections
import json
import statistics
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from simplenn_jax.base.errors import InputError
from simplenn_jax.runs.sweeps.figure import summary_figure
from simplenn_jax.runs.sweeps.tables import latex, markdown, rounded
from simplenn_jax.solvers.status import Status
from simplenn_jax.store.csv_text import write_csv
from simplenn_jax.store.curves import value_text
from simplenn_jax.store.figures import save_figure
from simplenn_jax.store.storage import write_atomically
from simplenn_jax.tasks.task import Metric, metric_named

Rows = list[dict[str, Any]]


class Summary(NamedTuple):
    trials: Rows
    rows: Rows  # One for each setting, the best first.
    folders: list[list[str]]  # Of each row's trials.
    varied: list[str]
    measures: list[str]  # The one that ranks comes first.
    ranking: Metric

    def table(self) -> tuple[list[str], list[list[Any]]]:
        """For people. A measure's cell has the texts of its mean and, if it has one, of its deviation."""
        counts = ["seeds", "failed"] if any(row["failed"] for row in self.rows) else ["seeds"]
        metrics = [metric_named(name) or Metric(name) for name in self.measures]
        metrics = [m for m in metrics if any(row[f"{m.name}_mean"] is not None for row in self.rows)]
        cells = [
            [value_text(row[name]) for name in (*self.varied, *counts)]
            + [rounded(row[f"{m.name}_mean"], row[f"{m.name}_std"], m.factor) for m in metrics]
            for row in self.rows
        ]
        return [*self.varied, *counts, *(metric.label for metric in metrics)], cells


def has_failed(result: Mapping[str, Any]) -> bool:
    return any(status.failed and status == result["status"] for status in Status)


def ranking_for(spec: Mapping[str, Any], names: Collection[str]) -> Metric:
    """Among the numbers that a trial has. By default it is the first on validation data, or else f."""
    usual = [name for name in (*(name for name in names if name.startswith("val_")), "f") if name in names]
    name = spec.get("rank_by", next(iter(usual), None))
    if name is None:
        raise InputError(
            f"give rank_by, to say which of {', '.join(names)} ranks the trials; finished ones are kept"
        )
    if name not in names:
        raise InputError(
            f"rank_by is {name!r}, but the trial has only {', '.join(names)}; finished trials are kept"
        )
    known = metric_named(name)
    if "best" in spec:
        return (known or Metric(name))._replace(lower_is_better=spec["best"] == "min")
    if known is None:
        raise InputError(f'say which {name} is best, with best = "max" or best = "min"')
    return known


def summarise(
    settings: Mapping[str, Any], results: Rows, varied: list[str], spec: Mapping[str, Any]
) -> Summary:
    """`settings` are by folder. The best row has the fewest failed seeds, and then the best mean."""
    measures = list(dict.fromkeys(name for result in results for name in result["numbers"]))
    if not all(map(has_failed, results)):
        ranking = ranking_for(spec, measures)
    else:
        ranking = Metric(spec.get("rank_by", next(iter(measures), "f")))
    measures = list(dict.fromkeys([ranking.name, *measures]))
    trials, groups = [], collections.defaultdict(list)
    for (folder, given), result in zip(settings.items(), results, strict=True):
        own = {name: given.get(name) for name in varied}
        trial = {"trial": folder, **own, "seed": given.get("seed", 0), "status": result["status"]}
        trial |= {name: result["numbers"].get(name) for name in measures}
        trial |= {
            "compile_seconds": result.get("compile_seconds"),
            "error": result.get("error"),
            "folder": folder,
        }
        trials.append(trial)
        groups[json.dumps(own)].append(trial)

    def row_of(group: Rows) -> dict[str, Any]:
        good = [trial for trial in group if not has_failed(trial) and trial[ranking.name] is not None]
        row = {name: group[0][name] for name in varied} | {
            "seeds": len(good),
            "failed": len(group) - len(good),
        }
        for measure in measures:
            found = [trial[measure] for trial in good if trial[measure] is not None]
            row[f"{measure}_mean"] = statistics.fmean(found) if found else None
            row[f"{measure}_std"] = statistics.stdev(found) if len(found) > 1 else None
        return row

    pairs = [(row_of(group), [trial["folder"] for trial in group]) for group in groups.values()]
    pairs.sort(key=lambda pair: (pair[0]["failed"], ranking.rank(pair[0][f"{ranking.name}_mean"])))
    rows = [{"rank": rank} | row for rank, (row, _) in enumerate(pairs, 1)]
    return Summary(trials, rows, [folders for _, folders in pairs], varied, measures, ranking)


def write_summary(out: Path, summary: Summary) -> None:
    for name, table in (("trials.csv", summary.trials), ("summary.csv", summary.rows)):
        write_csv(out / name, list(table[0]), [list(row.values()) for row in table])
    for name, written in (("summary.md", markdown), ("summary.tex", latex)):
        write_atomically(out / name, written(*summary.table()).encode("utf-8", "backslashreplace"))
    save_figure(summary_figure(summary.rows, summary.varied, summary.ranking), out / "summary.png")
