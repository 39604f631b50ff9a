"""Making and saving figures."""

import io
import os
from pathlib import Path
from typing import Any

from simplenn_jax.base.errors import check_choice
from simplenn_jax.base.written import Kind
from simplenn_jax.store.storage import write_atomically


def literal(text: object) -> str:
    """Text that matplotlib shows as it is, and neither reads as mathematics nor hides from a legend."""
    shown = str(text).replace("$", r"\$")
    return f" {shown}" if shown.startswith("_") else shown


def new_figure(rows: int, columns: int, width: float = 4.6, height: float = 3.3) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure((width * columns, height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def save_figure(figure: Any, path: str | os.PathLike[str], kind: Kind = Kind.FIGURE) -> None:
    """Its metadata tells its `kind`."""
    import matplotlib

    creator = {"metadata": {"Creator": kind.mark}}
    marks = {
        ".png": creator,
        ".svg": creator,
        ".pdf": creator,
        ".jpg": {"pil_kwargs": {"comment": kind.mark}},
    }
    suffix = Path(path).suffix.lower()
    check_choice("kind of figure", suffix, marks)
    content = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers refuse the default, Type 3.
        figure.savefig(content, format=suffix[1:], dpi=110, **marks[suffix])
    write_atomically(path, content.getvalue())
