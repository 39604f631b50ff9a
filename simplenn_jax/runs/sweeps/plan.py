"""A sweep's description, expanded to the settings of each trial."""

import itertools
import math
import random
from collections.abc import Callable, Mapping
from typing import Any

from simplenn_jax.base.errors import InputError, check_choice, check_int, check_real

MAX_TRIALS = 100_000
KEYS = ("train", "grid", "random", "cases", "samples", "seeds", "parallel", "rank_by", "best")
Settings = dict[str, Any]
# Whether a setting's draws between these bounds are whole numbers.
IsWhole = Callable[[str, list[Any]], bool]


def _table(given: Any, name: str) -> Settings:
    if not isinstance(given, Mapping):
        raise InputError(f"{name} must be a table: [{name}]")
    return {str(key).replace("-", "_"): value for key, value in given.items()}


def _values(name: str, values: Any) -> list[Any]:
    if not isinstance(values, list | tuple | range) or not values:
        raise InputError(f"{name} must be a list of one value or more, not {values!r}")
    return list(values)


def _draw(name: str, space: Any, generator: random.Random, is_whole: IsWhole) -> Any:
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
    return round(value) if is_whole(name, bounds) else float(f"{value:.4g}")


def expand(spec: Mapping[str, Any], is_whole: IsWhole) -> tuple[list[Settings], list[str]]:
    """Every trial's settings, and the names of those that vary."""
    if not spec:
        raise InputError("it is empty; give [grid], [random] or seeds")
    for key in spec:
        check_choice("key", key, KEYS)
    fixed, grid, spaces = (_table(spec.get(name, {}), name) for name in KEYS[:3])
    cases = [_table(case, "[cases]") for case in _values("cases", spec.get("cases", [{}]))]
    of_cases = list(dict.fromkeys(name for case in cases for name in case))
    # A case may replace what all trials share.
    names = [*(fixed | dict.fromkeys(of_cases)), *grid, *spaces, *(["seed"] if "seeds" in spec else [])]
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
    if (total := len(cases) * samples * math.prod(map(len, axes.values()))) > MAX_TRIALS:
        raise InputError(f"it has {total} trials, above the limit of {MAX_TRIALS}")
    generator = random.Random(0)
    drawn = [
        {name: _draw(name, space, generator, is_whole) for name, space in spaces.items()}
        for _ in range(samples)
    ]
    points = itertools.product(cases, drawn, itertools.product(*axes.values()))
    trials = [fixed | case | sample | dict(zip(axes, point, strict=True)) for case, sample, point in points]
    return trials, [name for name in (*of_cases, *spaces, *axes) if name != "seed"]
