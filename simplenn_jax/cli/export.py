"""simplenn export"""

from pathlib import Path
from typing import Annotated

import typer

from simplenn_jax.base.errors import check_choice, naming
from simplenn_jax.cli.output import say


def export(
    model: Annotated[Path, typer.Argument(help="A model, run folder or simpleNN .mat.")],
    out: Annotated[
        Path, typer.Argument(help="FILE.mat for simpleNN, FILE.jax for jax.export, or FILE.safetensors.")
    ],
) -> None:
    """Write a model in another form."""
    from simplenn_jax.store.storage import write_atomically
    from simplenn_jax.trained.model import load_model

    check_choice("suffix", out.suffix.lower(), (".mat", ".jax", ".safetensors"))
    loaded = load_model(model)
    with naming(out):
        if out.suffix.lower() == ".jax":
            write_atomically(out, bytes(loaded.export().serialize()))
        else:
            loaded.save(out)
    say(out)
