"""Knowing the files that we wrote, by their content. They are never data, and only they may be replaced."""

import enum
import re
from pathlib import Path

_END = 4096


class Kind(enum.Enum):
    """The value names the kind in a message."""

    MODEL = "a model"
    EXPORT = "an exported function"
    PREDICTIONS = "a table of predictions"
    SHEET = "a sheet of samples"
    FIGURE = "a figure of runs"

    @property
    def mark(self) -> str:
        """The text by which a file's metadata shows this kind."""
        return f"simplenn_jax_{self.name.lower()}"


# For the formats that have a sign of their own.
_SIGNS = {
    Kind.MODEL: rb'(?s)^.{8}\{"__metadata__":\{"simplenn_jax":"\{[^{]*\\"kind\\": \\"model\\"',
    Kind.PREDICTIONS: rb'^(file|instance),(label,"?p|"?predicted)\(',
}


def kind_of(path: Path) -> Kind | None:
    """Of a regular file. Metadata stands near its start, or else in a PDF or an export near its end."""
    with path.open("rb") as file:
        content = file.read(_END)
        if not content.startswith(b"%PDF"):
            file.seek(max(path.stat().st_size - _END, 0))
        content += file.read()
    for kind, sign in _SIGNS.items():
        if re.match(sign, content):
            return kind
    return next((kind for kind in Kind if kind.mark.encode() in content), None)


def is_run_folder(folder: Path) -> bool:
    """Whether a run or a sweep wrote it."""
    for record in (folder / "config.json", folder / "sweep.json"):
        if record.is_file():
            with record.open("rb") as file:
                if re.match(rb'\{\s*"format_version": \d+,\s*"(settings|parallel)"', file.read(_END)):
                    return True
    return False


def kind_of_model_file(path: Path) -> Kind:
    """What `Model.save` writes under this name."""
    return Kind.EXPORT if path.suffix.lower() == ".onnx" else Kind.MODEL
