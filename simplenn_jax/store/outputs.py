"""Whether a command may write to a file that the user named."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from simplenn_jax.base.errors import InputError, naming
from simplenn_jax.base.written import Kind, is_run_folder, kind_of
from simplenn_jax.store.files import OWN_FILES
from simplenn_jax.store.storage import is_special


def _check_writable(target: Path) -> None:
    if target.is_dir():
        raise InputError("it is a folder; name a file")
    folder = next(parent for parent in target.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{folder} is no folder that can be written to")


def check_output(
    path: Path, kind: Kind, inputs: Iterable[Any] = (), overwrite: bool = False, run: Path | None = None
) -> None:
    """Refuse to replace anything but an earlier file of this `kind`.

    `inputs` are what the command reads; those that are no paths are passed over. `run` is a run folder
    that it is going to write. `overwrite` allows any file but an input or one of a run folder.
    """
    with naming(path):
        if is_special(path):
            return
        target = path.resolve()
        if run is not None and run.resolve().is_relative_to(target):
            raise InputError("the run folder is there; choose another name")
        _check_writable(target)
        in_a_run = is_run_folder(target.parent) or (run is not None and target.parent == run.resolve())
        if in_a_run and target.name.casefold() in OWN_FILES:
            raise InputError("it is a file of a run folder, and is never replaced; choose another name")
        if not target.exists():
            return
        is_ours = kind_of(target) == kind or target.stat().st_size == 0
        named = (Path(each).expanduser() for each in inputs if isinstance(each, str | os.PathLike))
        for source in filter(Path.exists, named):
            holds_it = any(place.is_relative_to(source.resolve()) for place in (target, path.absolute()))
            if source.samefile(target) or (holds_it and not is_ours):
                raise InputError("it is an input of this command, and is never replaced; choose another name")
        if not is_ours and not overwrite:
            raise InputError(f"it exists, and is not {kind.value}; choose another name, or add --overwrite")


def with_folder(path: Path) -> Path:
    with naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    return path
