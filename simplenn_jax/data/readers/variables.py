"""Finding the images and labels among a file's named arrays."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from simplenn_jax.base.errors import InputError, check_choice
from simplenn_jax.data.readers.raw import Choices, Raw

Shapes = Mapping[str, tuple[int, ...]]

_IMAGES = {"z", "x", "fea", "data", "images", "image", "features"}
_LABELS = {"y", "gnd", "labels", "label", "target", "targets"}


def _core(name: str) -> str:
    return re.sub(r"train(ing)?|test(ing)?|set|[_/.\-]", "", name.lower())


def _only(names: list[str], shapes: Shapes, known: set[str], what: str, flag: str) -> str:
    named = [name for name in names if _core(name) in known] or names
    if len(named) != 1:
        listed = ", ".join(f"{name!r} {shapes[name]}" for name in (named or shapes)) or "no arrays"
        raise InputError(f"cannot tell which array holds the {what}; choose with {flag} among: {listed}")
    return named[0]


def _pair(shapes: Shapes, choices: Choices) -> tuple[str, str | None]:
    wide = [name for name, shape in shapes.items() if len(shape) > 1 and math.prod(shape) > max(shape)]
    wide = wide or [name for name, shape in shapes.items() if len(shape) > 1]
    wide += [name for name in shapes if _core(name) in _IMAGES and name not in wide]
    wide = [name for name in wide if name != choices.y_key and _core(name) not in _LABELS]
    x = choices.x_key or _only(wide, shapes, _IMAGES, "images", "--x_key")
    rest = [
        name
        for name, shape in shapes.items()
        if name != x and (_core(name) in _LABELS or math.prod(shape) in (shapes[x][0], shapes[x][-1]))
    ]
    if not rest and not choices.labelled and not choices.y_key:
        return x, None
    return x, choices.y_key or _only(rest, shapes, _LABELS, "labels", "--y_key")


def _read_pair(shapes: Shapes, read: Callable[[str], Any], choices: Choices) -> Raw:
    x_name, y_name = _pair(shapes, choices)
    x, y = read(x_name), None if y_name is None else read(y_name)
    y = y.toarray() if y is not None and hasattr(y, "toarray") else y
    # MATLAB users, and SVHN, put the instances on the last axis.
    if y is not None and x.ndim > 1 and x.shape[0] not in y.shape and x.shape[-1] in y.shape:
        x = x.T if x.ndim == 2 else np.moveaxis(x, -1, 0)
    return Raw(x, y, narrow="warn" if x_name == "Z" else "refuse")


def from_variables(shapes: Shapes, read: Callable[[str], Any], choices: Choices) -> Raw:
    """Choose by name and shape, and read only what is chosen. Names with "test" make a test part."""
    for name in (choices.x_key, choices.y_key):
        if name is not None:
            check_choice("array", name, shapes)
    shapes = {name: shape for name, shape in shapes.items() if shape}
    train, test = ({n: s for n, s in shapes.items() if word in n.lower()} for word in ("train", "test"))
    chosen = {choices.x_key, choices.y_key} - {None}
    if len(train) < 2 or len(test) < 2 or not chosen <= set(train):
        return _read_pair(shapes, read, choices)
    twins = {key: getattr(choices, key) for key in ("x_key", "y_key")}
    twins = {key: name and name.replace("train", "test") for key, name in twins.items()}
    for_test = choices._replace(**{key: name if name in test else None for key, name in twins.items()})
    return _read_pair(train, read, choices)._replace(test=_read_pair(test, read, for_test))
