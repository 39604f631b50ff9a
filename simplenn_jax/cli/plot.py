"""simplenn plot"""

from pathlib import Path
from typing import Annotated

import typer

from simplenn_jax.base.written import Kind
from simplenn_jax.cli.options import Overwrite
from simplenn_jax.cli.output import say


def plot(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or the folders of sweeps.")],
    out: Annotated[Path, typer.Option(help="The figure: .png, .svg or .pdf.")] = Path("runs.png"),
    overwrite: Overwrite = False,
    x: Annotated[str | None, typer.Option(help="seconds, steps, passes or iteration.")] = None,
    y: Annotated[
        str | None, typer.Option(help="Any recorded number. Default: f and the runs' metric.")
    ] = None,
) -> None:
    """Compare runs, or the settings of sweeps."""
    from simplenn_jax.store import curves
    from simplenn_jax.store.outputs import check_output, with_folder

    check_output(out, Kind.FIGURE, overwrite=overwrite)
    curves.plot(*runs, out=with_folder(out), x=x, y=y)
    say(out)
