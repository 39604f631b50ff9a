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
) -> None:
    """Compare runs by time and by iteration."""
    from simplenn_jax.store import curves
    from simplenn_jax.store.outputs import check_output, with_folder

    check_output(out, Kind.FIGURE, overwrite=overwrite)
    curves.plot(*runs, out=with_folder(out))
    say(out)
