"""The options of a training run, by name. The command line, sweeps and run folders share this table."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from simplenn_jax.errors import InputError, check_choice


class Flag(NamedTuple):
    """`kind` is the value's type; `tuple` means three whole numbers."""

    kind: type
    help: str


READING = {
    "dim": Flag(tuple, "Rows, columns and channels of an image."),
    "pixel_order": Flag(str, "row or column: how flat rows hold each channel plane. Default row."),
    "x_key": Flag(str, "The array of images, where a file has several."),
    "y_key": Flag(str, "The array of labels; for .npy and IDX, their file."),
    "label_column": Flag(str, "A CSV file's label column: its name, number from 0, first or last."),
    "index_base": Flag(int, "The first index of LIBSVM text, 0 or 1."),
}
FLAGS = {
    "val": Flag(str, "Validation data, or a share of DATA to hold out, such as 0.1. The best model is kept."),
    "test": Flag(str, "Test data. Default: the test part of DATA, if it has one."),
    **READING,
    "scale": Flag(float, "Divide pixels by this. Default 255 for 8-bit images."),
    "net": Flag(str, "A preset, or a .toml or .config file. Default CNN_4layers."),
    "init": Flag(str, "Start from this saved model (.safetensors, or simpleNN's .mat)."),
    "solver": Flag(str, "newton (default), fast-newton, sgd or adam."),
    "loss": Flag(str, "mse (default) or cross-entropy."),
    "C": Flag(float, "The regulariser is |weights|^2 / (2 C l); inf drops it. Default 0.01."),
    "seed": Flag(int, "Default 0."),
    "float64": Flag(bool, "Compute in float64."),
    "flip": Flag(bool, "Augment: mirror half the images."),
    "shift": Flag(int, "Augment: move each image by up to this many pixels."),
    "iter_max": Flag(int, "newton: iterations. Default 100."),
    "GNsize": Flag(int, "newton: instances in the curvature's subsample. Default 5% of DATA."),
    "xi": Flag(float, "newton: CG's relative tolerance. Default 0.1."),
    "CGmax": Flag(int, "newton: the most CG steps. Default 250."),
    "lambda": Flag(float, "newton, fast-newton: the first damping. Default 1."),
    "drop": Flag(float, "newton: lowers the damping. Default 2/3."),
    "boost": Flag(float, "newton: raises the damping. Default 3/2."),
    "eta": Flag(float, "newton: the line search's sufficient decrease. Default 1e-4."),
    "shuffle": Flag(int, "newton: 0 takes subsamples in the order of DATA. Default 1."),
    "Jacobian": Flag(int, "newton: 1 stores the Jacobian; 0 takes the better matrix-free product."),
    "product": Flag(str, "newton: stored, linearised or recomputed. Default: the fastest that fits."),
    "preconditioner": Flag(str, "newton: kronecker. Default none."),
    "first_batch": Flag(int, "fast-newton: the first batch size. Default 128."),
    "epoch_max": Flag(int, "Epochs. Default 500 for sgd and adam, and 30 for fast-newton."),
    "lr": Flag(float, "sgd, adam: the learning rate. Default 0.01 and 0.001."),
    "momentum": Flag(float, "sgd. Default 0."),
    "decay": Flag(float, "sgd, adam: the rate after t steps is lr / (1 + decay t). Default 0."),
    "cosine_epochs": Flag(float, "sgd, adam: lower the rate to 0 along a cosine over this many epochs."),
    "bsize": Flag(int, "The chunk size for the Newton solvers; the mini-batch (128) for sgd and adam."),
    "chunk": Flag(int, "The chunk size, for any solver."),
    "memory": Flag(str, "A budget such as 2GB. Default: what is free."),
    "stream": Flag(bool, "Keep the images in the host's memory, even if they fit the accelerator's."),
    "low_memory": Flag(bool, "On CPU, take slower matrix products that leave no backlog, even if it fits."),
    "devices": Flag(int, "Devices to use. Default: every accelerator, or one CPU device a core."),
    "time_max": Flag(float, "Stop after this many seconds of training."),
}


def parse_number(value: Any) -> float:
    """A number as simpleNN's options take it: 0.5, 2/3 or inf."""
    above, slash, below = str(value).partition("/")
    return float(above) / (float(below) if slash else 1)


def _whole(value: Any) -> int:
    if not parse_number(value).is_integer():
        raise ValueError(value)
    return int(parse_number(value))


def _convert(kind: type, value: Any) -> Any:
    if kind is tuple:
        rows, columns, channels = value
        return _whole(rows), _whole(columns), _whole(channels)
    if kind is bool:
        return {True: True, False: False}[value]
    if isinstance(value, list | dict):
        raise TypeError(value)
    return {int: _whole, float: parse_number, str: str}[kind](value)


def read_flags(given: Mapping[str, Any]) -> dict[str, Any]:
    """Typed values under their names in `FLAGS`, or "data". None counts as not given."""
    flags = {}
    for spelling, value in given.items():
        name = spelling.replace("-", "_")
        check_choice("option", name, ["data", *FLAGS])
        kind = FLAGS[name].kind if name in FLAGS else str
        if isinstance(value, str) and not value.strip():  # As a path it would be the current folder.
            raise InputError(f"{name} is empty; give it a value or leave it out")
        try:
            if value is not None:
                flags[name] = _convert(kind, value)
        except (ValueError, TypeError, KeyError, ZeroDivisionError):
            wanted = {
                int: "a whole number",
                float: "a number",
                bool: "true or false",
                tuple: "H W C",
                str: "text",
            }
            raise InputError(f"{name} must be {wanted[kind]}, not {value!r}") from None
    return flags


def for_json(value: Any) -> Any:
    """JSON has no infinity, so it is written as text, which `read_flags` takes back."""
    value = value.item() if hasattr(value, "item") else value
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
