"""From flags to a `Job`, and from a job to the flags that repeat it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from simplenn_jax.data.dataset import Dataset
from simplenn_jax.data.load import SAMPLE, load_dataset
from simplenn_jax.errors import InputError, check_choice, notice
from simplenn_jax.flags import READING, for_json, read_flags
from simplenn_jax.network.description import build
from simplenn_jax.network.files import declared_input
from simplenn_jax.runs.folder import INITIAL
from simplenn_jax.runs.job import SOLVERS, Job, Options, is_network_file
from simplenn_jax.runs.model import load_model
from simplenn_jax.solvers.solver import Solver

_PLAIN_OPTIONS = [
    field.name for field in dataclasses.fields(Options) if field.name not in ("steps", "matrix_free")
]


def _solver_flags(solver: Any) -> dict[str, str]:
    """The solver's field for each of its flags."""
    renamed = {"damping": "lambda", "batch_size": "first_batch" if solver.name == "fast-newton" else "bsize"}
    return {renamed.get(field.name, field.name): field.name for field in dataclasses.fields(solver)}


def limit_flag(solver: str) -> str:
    return "iter_max" if solver == "newton" else "epoch_max"


def to_settings(solver: Solver, options: Options) -> dict[str, Any]:
    """Every setting under its flag's name."""
    settings = {"solver": solver.name, limit_flag(solver.name): options.limits(solver).iterations}
    settings |= {flag: getattr(solver, field) for flag, field in _solver_flags(solver).items()}
    settings |= {name: getattr(options, name) for name in _PLAIN_OPTIONS}
    settings.setdefault("bsize", options.chunk)
    if "shuffle" in settings:
        settings["shuffle"] = int(settings["shuffle"])
    return {name: for_json(value) for name, value in settings.items()}


def solver_and_options(flags: Mapping[str, Any]) -> tuple[Solver, Options]:
    """Checks every value that needs no data."""
    flags, name = dict(flags), flags.get("solver", "newton")
    check_choice("solver", name, SOLVERS)
    own = _solver_flags(SOLVERS[name])
    jacobian = flags.pop("Jacobian", None) if name == "newton" else None
    check_choice("Jacobian", jacobian, (0, 1, None))
    check_choice("shuffle", flags.get("shuffle"), (0, 1, None))
    if jacobian is not None and "product" in flags and (flags["product"] == "stored") != bool(jacobian):
        raise InputError(f"Jacobian {jacobian} contradicts product {flags['product']}")
    if jacobian == 1:
        flags["product"] = "stored"
    if flags.get("preconditioner") == "none":
        del flags["preconditioner"]
    if "bsize" in flags and "bsize" not in own:
        flags["chunk"] = flags.pop("bsize")
    steps = flags.pop(limit_flag(name), None)
    if steps is None and name == "fast-newton":
        steps = flags.pop("iter_max", None)
    others = {flag for solver in SOLVERS.values() for flag in _solver_flags(solver)} - set(own)
    if unused := sorted((others | {"iter_max", "epoch_max", "Jacobian"}) & set(flags)):
        notice(f"{name} has no use for {', '.join(f'--{flag}' for flag in unused)}")
    solver = SOLVERS[name](**{field: flags[flag] for flag, field in own.items() if flag in flags})
    plain = {option: flags[option] for option in _PLAIN_OPTIONS if option in flags}
    return solver, Options(**plain, steps=steps, matrix_free=jacobian == 0)


def _share(val: str | None) -> float | None:
    try:
        return None if val is None or Path(val).exists() else float(val)
    except ValueError:
        return None


def _load_parts(flags: Mapping[str, Any], dim: Any, load: Callable[..., Dataset]) -> dict[str, Dataset]:
    reading = {name: flags.get(name) for name in READING if name in flags} | {"dim": dim and tuple(dim)}
    data = load(flags.get("data", SAMPLE), **reading)
    paths = {part: flags[part] for part in ("val", "test") if part in flags and _share(flags[part]) is None}
    if "y_key" in flags and (Path(flags.get("data", "")).parent / flags["y_key"]).is_file():
        del reading["y_key"]  # A file of labels belongs to the training images alone.
    parts = {part: load(path, **reading | {"dim": data.dim}) for part, path in paths.items()}
    bases = {(part.source or {}).get("index_base") for part in (data, *parts.values())}
    if {0, 1} <= bases:  # LIBSVM files share a base, and only an index 0 can prove it.
        return _load_parts({**flags, "index_base": 0}, dim, load)
    # As test data, a file with a test part stands for that part.
    return {"data": data} | {name: part.test or part for name, part in parts.items()}


def job_from_flags(flags: Mapping[str, Any], load: Callable[..., Dataset] = load_dataset) -> Job:
    solver, options = solver_and_options(flags)
    init, net, dim = (
        load_model(flags["init"]) if "init" in flags else None,
        flags.get("net"),
        flags.get("dim"),
    )
    if dim is None and (init or is_network_file(net)):
        dim = init.net.input_shape if init else declared_input(flags["net"])
    parts = _load_parts(flags, dim, load)
    return Job(
        parts["data"],
        net,
        solver,
        options,
        parts.get("val", _share(flags.get("val"))),
        parts.get("test"),
        init,
    )


def recorded_job(folder: Path, config: Mapping[str, Any], flags: Mapping[str, Any], **given: Any) -> Job:
    """The job of a run folder. `flags`, and any `given` data, val or test, replace what it recorded."""
    settings = read_flags(config["settings"])
    if "Jacobian" in flags:
        settings.pop("product", None)
    if flags.get("solver", settings["solver"]) != settings["solver"]:
        raise InputError(f"{folder}: its solver is {settings['solver']}, not {flags['solver']}")
    if settings["solver"] == "fast-newton" and "iter_max" in flags:
        del settings["epoch_max"]
    if settings["solver"] in ("newton", "fast-newton"):
        del settings["bsize"]
    solver, options = solver_and_options(settings | dict(flags))
    load = functools.cache(load_dataset)

    def part(name: str) -> Any:
        entry = config["data"][name] or {}
        if given.get(name) is not None or (not entry and name not in flags):
            return given.get(name)
        if share := _share(flags[name]) if name in flags else entry.get("share"):
            return share
        if name == "test" and name not in flags and entry.get("own"):
            return None
        source = entry.get("source") or config["data"]["data"]["source"] or {}
        if name not in flags and not entry.get("source"):
            raise InputError(
                f"{folder}: its {name} came from Python and not from a file; pass it as `{name}`"
            )
        source = source | {key: flags[key] for key in READING if key in flags}
        dim = source.get("dim")
        data = load(**source | {"path": flags.get(name, source.get("path")), "dim": dim and tuple(dim)})
        return data if name == "data" else data.test or data

    initial = flags.get("init", folder / INITIAL if config["initial_sha256"] else None)
    net = flags.get("net") or build(config["network"])
    return Job(part("data"), net, solver, options, part("val"), part("test"), initial and load_model(initial))
