"""Finding the images and labels among a file's named arrays."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from simplenn_jax.base.errors import InputError, check_choice
from simplenn_jax.data.kinds import MULTILABEL, REGRESSION
from simplenn_jax.data.readers.parts import ANY_PART, part_named
from simplenn_jax.data.readers.raw import Choices, Raw, with_parts

Shapes = Mapping[str, tuple[int, ...]]

_IMAGES = {"z", "x", "fea", "data", "images", "image", "features"}
_LABELS = {"y", "gnd", "labels", "label", "target", "targets"}


def from_cells(name: str, cells: list[np.ndarray]) -> np.ndarray:
    """A MATLAB cell array of labels, or of images, as one array."""
    if all(cell.size == 1 for cell in cells):
        return np.array([cell.item() for cell in cells])
    if len(shapes := {cell.shape for cell in cells}) > 1:
        raise InputError(
            f"the cell array {name!r} holds arrays of {len(shapes)} sizes; bring them to one, "
            "or save them as image files"
        )
    return np.stack(cells)


def _core(name: str) -> str:
    """The name without its part. Inside a struct or group, its last word may be the telling one."""
    whole, last = (
        re.sub(rf"{ANY_PART}|set|[_/.\-]", "", text.lower()) for text in (name, name.rpartition("/")[2])
    )
    return last if last in _IMAGES | _LABELS else whole


def _only(names: list[str], shapes: Shapes, known: set[str], what: str, flag: str) -> str:
    named = [name for name in names if _core(name) in known] or names
    if len(named) != 1:
        listed = ", ".join(f"{name!r} {shapes[name]}" for name in (named or shapes)) or "no arrays"
        raise InputError(f"cannot tell which array holds the {what}; choose with {flag} among: {listed}")
    return named[0]


def _has_a_row_each(shape: tuple[int, ...], images: tuple[int, ...], choices: Choices) -> bool:
    """Whether it may be the several targets of each image."""
    return choices.task in (MULTILABEL, REGRESSION) and len(shape) == 2 and shape[0] == images[0]


def _pair(shapes: Shapes, choices: Choices) -> tuple[str, str | None]:
    wide = [name for name, shape in shapes.items() if len(shape) > 1 and math.prod(shape) > max(shape)]
    wide = wide or [name for name, shape in shapes.items() if len(shape) > 1]
    wide += [name for name in shapes if _core(name) in _IMAGES and name not in wide]
    wide = [name for name in wide if name != choices.y_key and _core(name) not in _LABELS]
    x = choices.x_key or _only(wide, shapes, _IMAGES, "images", "--x_key")
    rest = [
        name
        for name, shape in shapes.items()
        if name != x
        and (
            _core(name) in _LABELS
            or math.prod(shape) in (shapes[x][0], shapes[x][-1])
            or _has_a_row_each(shape, shapes[x], choices)
        )
    ]
    if not rest and not choices.labelled and not choices.y_key:
        return x, None
    return x, choices.y_key or _only(rest, shapes, _LABELS, "labels", "--y_key")


def _is_stacked_last(shape: tuple[int, ...], choices: Choices) -> bool:
    """For MATLAB's images, where no labels tell which axis counts them."""
    readings = {False: shape[1:], True: shape[:-1]}

    def fits(image: tuple[int, ...]) -> bool:
        if choices.dim and not choices.resize:
            return (*image, 1)[:3] == choices.dim or (image[1:] + image[:1]) == choices.dim
        return (
            image[0] == image[1]
            and (*image, 1)[2] <= 4
            or (len(image) == 3 and image[1] == image[2] > 4 >= image[0])
        )

    likely = [last for last, image in readings.items() if fits(image)]
    if len(likely) == 1 or (choices.dim and len(set(shape)) > 1):
        return likely == [True]
    raise InputError(
        f"an array of shape {shape} may be {shape[0]} images of {readings[False]}, or {shape[-1]} of "
        f"{readings[True]} as MATLAB stacks them; say which with --dim H W C, or save it as H x W x C x N"
    )


def _read_pair(shapes: Shapes, read: Callable[[str], Any], choices: Choices, matlab: bool) -> Raw:
    x_name, y_name = _pair(shapes, choices)
    x, y = read(x_name), None if y_name is None else read(y_name)
    y = y.toarray() if y is not None and hasattr(y, "toarray") else y
    # MATLAB users, and SVHN, put the instances on the last axis.
    if y is None:
        last = matlab and x.ndim > 2 and _is_stacked_last(x.shape, choices)
    else:
        last = x.ndim > 1 and x.shape[0] not in y.shape and x.shape[-1] in y.shape
        if matlab and x.ndim > 2 and x.shape[0] == x.shape[-1] and len(shapes[x_name]) > 2:
            last = _is_stacked_last(x.shape, choices)
    if last:
        x = x.T if x.ndim == 2 else np.moveaxis(x, -1, 0)
    return Raw(x, y, narrow="warn" if x_name == "Z" else "refuse")


def _part(name: str) -> str | None:
    return next((word for word in ("train", "test") if word in name.lower()), None) or part_named(name)


def from_variables(shapes: Shapes, read: Callable[[str], Any], choices: Choices, matlab: bool = False) -> Raw:
    """Choose by name and shape, and read only what is chosen. Names with "val" or "test" make those parts."""
    for name in (choices.x_key, choices.y_key):
        if name is not None:
            check_choice("array", name, shapes)
    shapes = {name: shape for name, shape in shapes.items() if shape}
    groups = {
        part: {n: s for n, s in shapes.items() if _part(n) == part} for part in ("train", "val", "test", None)
    }
    plain, train = groups.pop(None), groups.pop("train")
    train = train if len(train) > 1 else train | plain
    # A list of row numbers, such as test_index, is no part.
    others = {
        str(part): group
        for part, group in groups.items()
        if any(math.prod(s) > max(s) for s in group.values())
    }
    if not others or len(train) < 2 or not {choices.x_key, choices.y_key} <= {None, *train}:
        return _read_pair(shapes, read, choices, matlab)
    parts = {"train": _read_pair(train, read, choices, matlab)}
    for part, group in others.items():
        twins = {
            key: next((name for name in group if given and _core(name) == _core(given)), None)
            for key, given in (("x_key", choices.x_key), ("y_key", choices.y_key))
        }
        parts[part] = _read_pair(group, read, choices._replace(labelled=False, **twins), matlab)
    return with_parts(parts)
