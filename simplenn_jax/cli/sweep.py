"""simplenn sweep"""

from pathlib import Path
from typing import Annotated, Any

import typer

from simplenn_jax.cli.output import say, say_table, tell
from simplenn_jax.cli.session import configure_for


def _spread(row: dict[str, Any], measure: str, scale: float, digits: int) -> str:
    values = (row[f"{measure}_{part}"] for part in ("mean", "std"))
    return " +- ".join(f"{scale * value:.{digits}f}" for value in values if value is not None)


def sweep(
    file: Annotated[Path, typer.Argument(help="The sweep's TOML file.")],
    out: Annotated[Path, typer.Option(help="Its folder. Run the same command again to go on.")],
    devices: Annotated[int | None, typer.Option(help="CPU devices. Default: one per core.")] = None,
) -> None:
    """Run a grid or random search over train's options, times seeds."""
    configure_for(devices)

    from simplenn_jax.runs.sweeps.run import sweep as run_sweep

    try:
        rows = run_sweep(file, out)
    except KeyboardInterrupt:
        tell("the sweep is saved; run the same command to go on")
        raise
    names = list(rows[0])[: list(rows[0]).index("failed") + 1]
    columns = {
        "val %": ("val_accuracy", 100, 2),
        "test %": ("test_accuracy", 100, 2),
        "f": ("f", 1, 4),
        "seconds": ("seconds", 1, 1),
    }
    cells = [
        [*(row[name] for name in names), *(_spread(row, *column) for column in columns.values())]
        for row in rows
    ]
    say_table([*names, *columns], cells)
    say(f"ranked on validation data; summary.csv, trials.csv and summary.png are in {out}")
    if not any(row["seeds"] for row in rows):
        tell("error: every trial failed; trials.csv says why")
        raise typer.Exit(1)
