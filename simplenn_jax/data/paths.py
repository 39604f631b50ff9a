"""Images that a model is given by their paths."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from simplenn_jax.data.dataset import Dataset
from simplenn_jax.data.load import load_dataset
from simplenn_jax.data.readers.decoding import is_picture
from simplenn_jax.data.readers.pictures import read_listed
from simplenn_jax.data.readers.raw import Choices, Like


def _lists_paths(given: Any) -> bool:
    """A list, or an array or column of text."""
    is_list = isinstance(given, list | tuple) or getattr(getattr(given, "dtype", None), "kind", "") in (
        "U",
        "O",
    )
    return is_list and isinstance(next(iter(given), None), str | os.PathLike)


def read_if_paths(given: Any, reading: Mapping[str, Any]) -> Any:
    """Paths become a `Dataset`, and anything else stays as it is. `reading` is a model's."""
    if isinstance(given, str | os.PathLike):
        if not is_picture(Path(given)):
            return load_dataset(given, **reading, labelled=False, part="test")
        given = [given]
    if not _lists_paths(given):
        return given
    choices = Choices(
        like=Like.of(reading["like"]),
        pixel_order=reading.get("pixel_order", "row"),
        crop=reading.get("crop", True),
    )
    return Dataset(read_listed([Path(path).expanduser() for path in given], choices), source={})
