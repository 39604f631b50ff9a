"""config.json: what a run was, and how two such records differ."""

import dataclasses
import importlib.metadata
import json
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from simplenn_jax.base.machine import processor
from simplenn_jax.config.options import flag_defaults, flag_values, with_values
from simplenn_jax.data.dataset import Dataset, sha256
from simplenn_jax.models.network.description import build, describe
from simplenn_jax.objective.objective import model_of
from simplenn_jax.solvers.solver import SOLVERS
from simplenn_jax.store import migrations
from simplenn_jax.store.files import read_if_there
from simplenn_jax.store.fingerprint import changes_of_problem
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.settings import Settings

# These end a run or constrain its plan, and change no more than its rounding.
_FREE = ("iter_max", "epoch_max", "step_max", "time_max", "patience", "calibrate", "memory", "low_memory")


def describe_data(data: Dataset) -> dict[str, Any]:
    return {"sha256": sha256(data), "count": len(data), "source": data.source}


def environment() -> dict[str, Any]:
    """What can change the bits of a run besides its settings and data."""
    versions = {
        name: importlib.metadata.version(name) for name in ("simplenn-jax", "jax", "jaxlib", "optax", "numpy")
    }
    device = jax.devices()[0]
    devices = {
        "platform": device.platform,
        "kind": processor().name if device.platform == "cpu" else device.device_kind,
        "processes": jax.process_count(),
        "matmul_precision": jax.config.values["jax_default_matmul_precision"] or "highest",
        "xla_flags": sorted(os.environ.get("XLA_FLAGS", "").split()),
    }
    return {"versions": versions | {"python": platform.python_version()}, "devices": devices}


def describe_loop(loop: Loop, **inputs: Any) -> dict[str, Any]:
    """The content of config.json, as it reads back."""
    settings = loop.settings.flags() | {"devices": loop.mesh.size}
    revisions = loop.solver.revisions()
    if loop.objective.augment is not None and model_of(loop.objective).is_random:
        revisions["the draw of dropout beside augmentation"] = 2
    config = {
        "settings": settings,
        **inputs,
        "revisions": revisions,
        "predicted_peak_bytes": loop.peak_bytes,
        **environment(),
    }
    return json.loads(json.dumps(config))


def read_record(folder: Path, name: str) -> dict[str, Any] | None:
    """config.json or result.json. An option that is newer than the run had its default there."""
    record = read_if_there(folder, name)
    if record is not None:
        solver = SOLVERS.get(record["settings"]["solver"])
        defaults = flag_defaults(Settings) | (flag_defaults(solver) if solver else {})
        record["settings"] = defaults | migrations.settings(record["settings"], record["format_version"])
    if record is not None and record.get("network"):
        record["network"] = describe(build(record["network"]))
    return record


def with_recorded_choices(settings: Settings, recorded: Mapping[str, Any] | None) -> Settings:
    """What the user left to the machine stays as the `recorded` run first chose it."""
    if recorded is None or recorded["settings"]["solver"] != settings.solver.name:
        return settings
    old, given = recorded["settings"], flag_values(settings)
    chosen = {
        name: given[name] or old[name] for name in ("chunk", "devices", "stream", "low_memory", "scale")
    }
    chosen["C"] = float(old["C"]) if settings.C is None else settings.C
    left_open = {
        name: old.get(name) for name in settings.solver.planned if flag_values(settings.solver)[name] is None
    }
    return dataclasses.replace(settings, solver=with_values(settings.solver, left_open), **chosen)


def _changes(kind: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [
        f"{kind} {name} was {old[name]}, and is now {new.get(name)}"
        for name in old
        if old[name] != new.get(name)
    ]


def changes_of_run(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Differences of data, network and settings."""

    def identity(entry: Any) -> str | None:
        return entry and (
            f"a share of {entry['share']}" if "share" in entry else f"SHA-256 {entry['sha256'][:12]}"
        )

    names = {"data": "training data", "val": "validation data", "test": "test data"}
    data = ({names[part]: identity(entry) for part, entry in config["data"].items()} for config in (old, new))
    changes = _changes("the", *data)
    changes += _changes(
        "the setting", {k: v for k, v in old["settings"].items() if k not in _FREE}, new["settings"]
    )
    if old["network"] != new["network"]:
        changes.append("the network (net) is another")
    if old["initial_sha256"] != new["initial_sha256"]:
        changes.append("the initial model (init) is another")
    return changes + changes_of_problem(old.get("problem", {}), new.get("problem", {}))


def changes_of_machine(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    versions = _changes("the version of", old["versions"], new["versions"])
    products = _changes("the setting", {"low_memory": old["settings"]["low_memory"]}, new["settings"])
    revised = [
        f"{part} has been revised since"
        for part, number in new["revisions"].items()
        if old.get("revisions", {}).get(part, 1) != number
    ]
    return revised + versions + products + _changes("the device's", old["devices"], new["devices"])
