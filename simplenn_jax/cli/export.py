"""simplenn export"""

from pathlib import Path
from typing import Annotated

import typer

from simplenn_jax.base.errors import check_choice, naming
from simplenn_jax.base.written import Kind, kind_of_model_file
from simplenn_jax.cli.options import Overwrite
from simplenn_jax.cli.output import say


def export(
    model: Annotated[Path, typer.Argument(help="A model, run folder or simpleNN .mat.")],
    out: Annotated[
        Path,
        typer.Argument(
            help="FILE.onnx, FILE.mat for simpleNN, FILE.jax for jax.export, or FILE.safetensors."
        ),
    ],
    overwrite: Overwrite = False,
) -> None:
    """Write a model in another form."""
    from simplenn_jax.store.outputs import check_output, with_folder
    from simplenn_jax.store.storage import write_atomically
    from simplenn_jax.trained.model import load_model

    check_choice("suffix", out.suffix.lower(), (".onnx", ".mat", ".jax", ".safetensors"))
    is_function = out.suffix.lower() == ".jax"
    check_output(out, Kind.EXPORT if is_function else kind_of_model_file(out), [model], overwrite)
    loaded = load_model(model)
    with naming(out):
        if is_function:
            write_atomically(with_folder(out), bytes(loaded.export().serialize()))
        else:
            loaded.save(with_folder(out))
    say(out)
