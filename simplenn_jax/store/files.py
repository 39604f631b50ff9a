"""A run's folder: claiming it, and reading and writing its files."""

import json
import os
import secrets
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import filelock

from simplenn_jax.base.errors import InputError, naming
from simplenn_jax.store.storage import PARTIAL, read_json, write_atomically

CONFIG = "config.json"
METRICS = "metrics.jsonl"
RESULT = "result.json"
MODEL = "model.safetensors"
PARAMS = "params.safetensors"
CHECKPOINT = "checkpoint.safetensors"
INITIAL = "initial.safetensors"
CURVES = "curves.png"
HELD_OUT = "held_out.csv"
HELD_OUT_SCORES = "held_out.safetensors"
PAGE = "inspect.html"
SWEEP = "sweep.json"
TRIAL = "trial.json"
_LOCK = ".lock"
OWN_FILES = {CONFIG, METRICS, RESULT, MODEL, PARAMS, CHECKPOINT, INITIAL, CURVES, PAGE, SWEEP, TRIAL, _LOCK}
OWN_FILES |= {
    HELD_OUT,
    HELD_OUT_SCORES,
    "trials.csv",
    "summary.csv",
    "summary.png",
    "summary.md",
    "summary.tex",
    "profile.json",
    "profile.html",
    "profile.trace.json.gz",
}


def fresh_name() -> Path:
    """The suffix keeps apart runs that start in one second."""
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def check_free(path: Path, own_file: str | None) -> None:
    """Refuse a folder that holds anything, unless it holds `own_file`."""
    names = {file.name for file in path.iterdir() if file.suffix != PARTIAL} if path.exists() else set()
    # A run that was killed before it wrote its record may have left the model that it starts from.
    used = names - {_LOCK, INITIAL} if _LOCK in names else names
    if used and own_file not in used:
        mend = ", or go on with --resume" if CONFIG in used else ""
        raise InputError(f"the folder is not empty, and is never overwritten; choose another --out{mend}")


def claim(path: Path, own_file: str | None) -> filelock.BaseFileLock:
    """Create and lock a folder that is empty or holds `own_file`. The lock ends with the process."""
    with naming(path):
        check_free(path, own_file)  # Leaves no lock file in somebody else's folder.
        path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / _LOCK, timeout=0, thread_local=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                "another run is using this folder; wait for it, or choose another --out"
            ) from None
        try:
            check_free(path, own_file)
        except InputError:
            lock.release()
            raise
    return lock


def check_has_model(folder: Path) -> None:
    config = read_if_there(folder, CONFIG)
    if config is not None and config.get("network") is None:
        raise InputError(
            f"{folder}: `fit` wrote this folder, and the model is not in it, only its weights ({PARAMS}); "
            "run the script again with resume=True to get them back or to go on, "
            "or give `reproduce` its function"
        )


def read_if_there(folder: str | os.PathLike[str], name: str) -> dict[str, Any] | None:
    with naming(folder):
        return read_json(Path(folder, name)) if Path(folder, name).exists() else None


def read_metrics(folder: str | os.PathLike[str]) -> list[dict[str, Any]]:
    file = Path(folder, METRICS)
    with naming(file):
        try:
            return [json.loads(line) for line in file.read_text("utf-8").splitlines() if line.strip()]
        except json.JSONDecodeError as error:
            raise InputError(f"a line is not valid JSON: {error}") from None


def write_metrics(folder: Path, history: Iterable[dict[str, Any]]) -> None:
    write_atomically(folder / METRICS, "".join(f"{json.dumps(record)}\n" for record in history).encode())


def trial_name(number: int) -> str:
    return f"trial-{number:04}"
