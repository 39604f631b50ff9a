"""simplenn sweep"""

from pathlib import Path
from typing import Annotated

import typer

from simplenn_jax.cli.function import Function, loaded
from simplenn_jax.cli.output import say, say_table, tell
from simplenn_jax.cli.session import configure_for


def sweep(
    file: Annotated[Path, typer.Argument(help="The sweep's TOML file.")],
    out: Annotated[Path, typer.Option(help="Its folder. Run the same command again to go on.")],
    devices: Annotated[int | None, typer.Option(help="CPU devices. Default: one per core.")] = None,
    function: Function = None,
) -> None:
    """Run a grid or random search over train's options or your function's, times seeds."""
    configure_for(devices)

    from simplenn_jax.runs.sweeps.run import run_sweep
    from simplenn_jax.runs.sweeps.tables import texts

    try:
        summary = run_sweep(file, out, None if function is None else loaded(function))
    except KeyboardInterrupt:
        tell("the sweep is saved; run the same command to go on")
        raise
    header, cells = summary.table()
    say_table(header, texts(cells, str, " +- ".join))
    say(f"ranked by {summary.ranking.title}; trials.csv and the summary (.csv, .md, .tex, .png) are in {out}")
    if not any(row["seeds"] for row in summary.rows):
        tell("error: every trial failed; trials.csv says why")
        raise typer.Exit(1)
