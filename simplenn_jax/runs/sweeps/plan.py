"""A sweep's description, expanded to the flags of each trial."""

import itertools
import math
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from simplenn_jax.base.errors import InputError, check_choice, check_int, check_real, naming, notice
from simplenn_jax.config.config import known_flags
from simplenn_jax.config.options import read_flags

MAX_TRIALS = 100_000
_KEYS = ("train", "grid", "random", "samples", "seeds", "parallel")
_PATHS = ("data", "val", "test", "net", "init", "pretrained", "table")


def _table(spec: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(spec.get(name, {}), Mapping):
        raise InputError(f"{name} must be a table: [{name}]")
    table = {key.replace("-", "_"): value for key, value in spec.get(name, {}).items()}
    with naming(f"[{name}]"):
        read_flags(dict.fromkeys(table), known_flags())
    return table


def _values(name: str, values: Any) -> list[Any]:
    if not isinstance(values, list | tuple) or not values:
        raise InputError(f"{name} must be a list of one value or more, not {values!r}")
    return list(values)


def _draw(name: str, space: Any, generator: random.Random) -> Any:
    # Only `random()` keeps its stream from one Python to the next.
    u = generator.random()
    if not isinstance(space, Mapping):
        return _values(name, space)[int(u * len(space))]
    scale, bounds = next(iter(space.items()), (None, None))
    if len(space) != 1 or scale not in ("log", "uniform") or not isinstance(bounds, list) or len(bounds) != 2:
        raise InputError(f"{name} must be a list, {{ log = [low, high] }} or {{ uniform = [low, high] }}")
    for bound in bounds:
        check_real(f"each bound of {name}", bound, "(0, inf)" if scale == "log" else "(-inf, inf)")
    low, high = map(math.log, bounds) if scale == "log" else bounds
    value = math.exp(low + u * (high - low)) if scale == "log" else low + u * (high - low)
    return round(value) if known_flags()[name].kind is int else float(f"{value:.4g}")


def expand(spec: Mapping[str, Any], base: Path) -> tuple[list[dict[str, Any]], list[str]]:
    """Every trial's flags, and the names of the options that vary. Paths may be relative to `base`."""
    if not spec:
        raise InputError("it is empty; give [grid], [random] or seeds")
    for key in spec:
        if key in known_flags():
            raise InputError(f"{key} must be under [train], [grid] or [random]")
        check_choice("key", key, _KEYS)
    fixed, grid, spaces = (_table(spec, name) for name in _KEYS[:3])
    names = [*fixed, *grid, *spaces, *(["seed"] if "seeds" in spec else [])]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{twice[0]} is given in two places")
    if bool(spaces) != ("samples" in spec):
        raise InputError("a [random] table and `samples = N`, above the tables, go together")
    samples, seeds = spec.get("samples", 1), spec.get("seeds")
    check_int("samples", samples, most=MAX_TRIALS)
    if seeds is not None:
        if not isinstance(seeds, list):
            check_int("seeds", seeds, most=MAX_TRIALS)
        grid["seed"] = seeds if isinstance(seeds, list) else list(range(seeds))
    axes = {name: _values(name, values) for name, values in grid.items()}
    if (total := samples * math.prod(map(len, axes.values()))) > MAX_TRIALS:
        raise InputError(f"it has {total} trials, above the limit of {MAX_TRIALS}")
    if "val" not in names:
        notice("trials are ranked on validation data, so a tenth of the data is held out (val = 0.1)")
        fixed["val"] = 0.1
    generator = random.Random(0)
    drawn = [{name: _draw(name, space, generator) for name, space in spaces.items()} for _ in range(samples)]
    known = known_flags()
    points = itertools.product(drawn, itertools.product(*axes.values()))
    trials = [
        read_flags(fixed | sample | dict(zip(axes, point, strict=True)), known) for sample, point in points
    ]
    for trial, name in itertools.product(trials, _PATHS):
        if name in trial and (base / trial[name]).exists():
            trial[name] = str((base / trial[name]).resolve())
    return trials, [name for name in (*spaces, *axes) if name != "seed"]
