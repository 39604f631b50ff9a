"""Loading the function that --function names. Only the caller names code to run, and never a file of ours."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from simplenn_jax.base.errors import InputError, check_choice, naming

Function = Annotated[
    str | None,
    typer.Option(metavar="FILE.py:NAME", help="Your function, which runs a trial in place of train."),
]


def loaded(place: str) -> Callable[..., Any]:
    """The file runs as a module, so its block for `__main__` does not. It may import the files beside it."""
    file, _, name = place.rpartition(":")
    spec = importlib.util.spec_from_file_location("__study__", file) if name.isidentifier() else None
    if spec is None or spec.loader is None:
        raise InputError(f"--function must be FILE.py:NAME, such as study.py:trial, not {place!r}")
    with naming(file):
        Path(file).stat()
    sys.path.insert(0, str(Path(file).resolve().parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    with naming(file):
        check_choice("function", name, [each for each, value in vars(module).items() if callable(value)])
    return getattr(module, name)
