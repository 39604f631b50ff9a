"""simplenn plot"""

from pathlib import Path
from typing import Annotated

import typer

from simplenn_jax.cli.output import say


def plot(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or the folders of sweeps.")],
    out: Annotated[Path, typer.Option(help="The figure: .png, .svg or .pdf.")] = Path("runs.png"),
) -> None:
    """Compare runs by time and by iteration."""
    from simplenn_jax.store import curves

    curves.plot(*runs, out=out)
    say(out)
