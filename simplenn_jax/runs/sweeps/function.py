"""A trial that is a user's function: calling it, reading what it gives, and its record in trial.json."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import json
import math
import traceback
import types
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from simplenn_jax.base.errors import InputError
from simplenn_jax.objective.execution import confined_to
from simplenn_jax.runs.surroundings import Surroundings, surrounded_by
from simplenn_jax.solvers.any_optax import OptaxInfo
from simplenn_jax.solvers.fast_newton import FastNewtonInfo
from simplenn_jax.solvers.levenberg_marquardt import LevenbergMarquardtInfo
from simplenn_jax.solvers.newton import NewtonInfo
from simplenn_jax.solvers.solver import Record
from simplenn_jax.store import files
from simplenn_jax.store.record import environment
from simplenn_jax.store.storage import write_json
from simplenn_jax.trained.model import Model, params_sha256
from simplenn_jax.training.verdict import Fit

Json = dict[str, Any]
_INFOS = (NewtonInfo, FastNewtonInfo, LevenbergMarquardtInfo, OptaxInfo)
# The keys of a record that say how a run went, and not how good its weights are.
_BOOKKEEPING = {
    "iteration",
    "steps",
    "params_crc32",
    *(name.rstrip("_") for info in _INFOS for name in info._fields),
}


class TrialFailed(Exception):
    """The function raised."""


def encoded(value: Any) -> Any:
    """A setting as JSON, which has no infinity."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [encoded(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: encoded(item) for name, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if not isinstance(value, str | int | float | None):
        raise InputError(
            f"a setting must be a number, text, or a list or table of them, not {value!r:.60}; "
            "pass a name, and let the function look it up"
        )
    return value


def decoded(value: Any) -> Any:
    """Lists become tuples, which a Flax module can take as an attribute."""
    if isinstance(value, list):
        return tuple(map(decoded, value))
    if isinstance(value, dict):
        return (
            float(value["$float"])
            if "$float" in value
            else {name: decoded(item) for name, item in value.items()}
        )
    return value


def _compiled_text(code: types.CodeType) -> str:
    constants = [
        _compiled_text(each) if isinstance(each, types.CodeType) else repr(each) for each in code.co_consts
    ]
    return repr((code.co_code, code.co_names, constants))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()


def _described(result: Any) -> Json:
    """The status, the numbers and the identity of what a function gave."""
    if isinstance(result, Fit):
        crc32 = zlib.crc32(b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(result.params)))
        kept: Record = next(
            (record for record in result.history[::-1] if record["params_crc32"] == crc32), {}
        )
        numbers = {
            name: value for name, value in kept.items() if name not in _BOOKKEEPING and value is not None
        }
        numbers |= {"f": result.f, "seconds": result.seconds}
        status, compile_seconds, weights = (
            str(result.status),
            result.compile_seconds,
            params_sha256(result.params),
        )
    elif isinstance(result, Model) and result.result:
        found = result.result
        numbers = {
            name: value
            for name, value in found.items()
            if name.startswith(("val_", "test_")) and value is not None
        }
        numbers |= {"f": found["f"], "seconds": found["seconds"]}
        status, compile_seconds, weights = found["status"], found["compile_seconds"], found["params_sha256"]
    elif isinstance(result, Mapping) and result:
        numbers, status, compile_seconds, weights = dict(result), "finished", None, None
        for name, value in numbers.items():
            if not isinstance(name, str) or np.shape(value) or np.asarray(value).dtype.kind not in "biuf":
                raise InputError(
                    f"the function must give one number for each name, but {name!r} is {value!r:.60}"
                )
    else:
        raise InputError(
            f"the function must give a Fit, a trained Model or a dict of numbers, not {result!r:.60}"
        )
    numbers = {
        name: float(value) if value is not None and np.isfinite(value) else None
        for name, value in numbers.items()
    }
    return {
        "status": status,
        "numbers": numbers,
        "compile_seconds": compile_seconds,
        "params_sha256": weights,
    }


@dataclasses.dataclass(frozen=True)
class TrialFunction:
    function: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"function must be the function itself, not {self.function!r}")

    @functools.cached_property
    def identity(self) -> Json:
        """Digests of its source and of the file around it. Without a file, its compiled form stands in."""
        inner = inspect.unwrap(getattr(self.function, "func", self.function))
        inner = inner if inspect.isroutine(inner) else type(inner).__call__
        source, file = _compiled_text(inner.__code__) if hasattr(inner, "__code__") else "", None
        with contextlib.suppress(OSError, TypeError):
            source, file = inspect.getsource(inner), _digest("".join(inspect.findsource(inner)[0]))
        return {"name": inner.__name__, "source_sha256": _digest(source), "file_sha256": file}

    def changes_since(self, earlier: Json) -> list[str]:
        name = self.identity["name"]
        if earlier["source_sha256"] != self.identity["source_sha256"]:
            return [f"the source of the function {name} has changed"]
        if earlier["file_sha256"] != self.identity["file_sha256"]:
            return [f"the source of the file around the function {name} has changed"]
        return []

    def arguments(self, settings: Json, folder: Path) -> Json:
        """It gets `seed` and `out` if it takes them."""
        signature = inspect.signature(self.function)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        offered = {
            name: value
            for name, value in {"seed": 0, "out": folder}.items()
            if takes_any or name in signature.parameters
        }
        if (
            "seed" in signature.parameters
            and signature.parameters["seed"].default is not inspect.Parameter.empty
        ):
            del offered["seed"]
        arguments = offered | decoded(settings)
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise InputError(
                f"{self.identity['name']}{signature} cannot take {json.dumps(settings)}: {error}"
            ) from None
        return arguments

    def run(self, settings: Json, folder: Path, devices: tuple[Any, ...], around: Surroundings) -> Json:
        """Call it, and write trial.json, which marks the trial as finished."""
        arguments = self.arguments(settings, folder)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with confined_to(devices), surrounded_by(around):
                result = self.function(**arguments)
        except Exception as error:  # The user's code may raise anything.
            frames = traceback.extract_tb(error.__traceback__)
            own = frames[min(1, len(frames) - 1)]
            raise TrialFailed(
                f"{type(error).__name__}: {error} ({Path(own.filename).name}, line {own.lineno})"
            ) from error
        record = {"settings": settings, "function": self.identity, "device_count": len(devices)}
        record |= _described(result) | environment()
        if not isinstance(result, Mapping) and not (folder / files.METRICS).exists():
            files.write_metrics(folder, result.history)
        write_json(folder / files.TRIAL, record)
        return record
