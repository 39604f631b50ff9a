"""config.json: what a run was, and how two such records differ."""

import dataclasses
import importlib.metadata
import json
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from simplenn_jax.base.errors import InputError, naming
from simplenn_jax.base.machine import processor
from simplenn_jax.config.config import Config, Flags, configured
from simplenn_jax.models.network.description import build, describe
from simplenn_jax.store import files, migrations
from simplenn_jax.store.fingerprint import changes_of_problem
from simplenn_jax.training.hosts import from_leader
from simplenn_jax.training.loop import Loop

Json = Mapping[str, Any]
# These end a run or constrain its plan, and change no more than its rounding.
_FREE = ("iter_max", "epoch_max", "step_max", "time_max", "patience", "calibrate", "memory", "low_memory")
_FREE += ("kernels", "estimate")
_PARTS = {"data": "training data", "val": "validation data", "test": "test data"}


class Recorded(NamedTuple):
    """A run folder, and its config.json."""

    folder: Path
    record: dict[str, Any]

    def config(self, given: Flags) -> Config:
        """The run's own, apart from what is `given`."""
        with naming(self.folder):
            config = configured(given, self.record["settings"])
        times_horizon = self.record["times_horizon"] and "horizon" not in given
        return dataclasses.replace(
            config, counts_waiting=self.record["counts_waiting"], times_horizon=times_horizon
        )


def read_recorded(folder: Path) -> Recorded | None:
    record = from_leader(lambda: files.read_if_there(folder, files.CONFIG))
    if record is None:
        return None
    # Describing the network again adds any option of a layer that is newer than the run.
    network = record["network"] and describe(build(record["network"]))
    return Recorded(folder, migrations.config(record) | {"network": network})


def recorded_run(folder: Path) -> Recorded:
    if (recorded := read_recorded(folder)) is None:
        raise InputError(f"{folder}: it has no {files.CONFIG}, so it is not a run folder")
    return recorded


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


def run_settings(loop: Loop, inputs: Json) -> dict[str, Any]:
    """As they read back. Those in `inputs` come from an objective that was given in Python."""
    settings = (
        loop.config.settings() | {"devices": loop.data.execution.mesh.size} | inputs.get("settings", {})
    )
    return json.loads(json.dumps(settings))


def describe_run(loop: Loop, inputs: Json) -> dict[str, Any]:
    """The content of config.json, as it reads back. `inputs` describes the data and the network."""
    record = {
        "settings": None,  # It comes first, because `is_run_folder` knows the file by that.
        "counts_waiting": loop.config.counts_waiting,
        "times_horizon": loop.config.times_horizon,
        "backend": loop.data.execution.backend._replace(bfloat16=loop.objective.bfloat16)._asdict(),
        "predicted_peak_bytes": loop.peak_bytes,
        "revised": [],
        **environment(),
        **inputs,
    }
    record["settings"] = run_settings(loop, inputs)
    return json.loads(json.dumps(record))


def _changes(kind: str, old: Json, new: Json) -> list[str]:
    return [
        f"{kind} {name} was {old[name]}, and is now {new.get(name)}"
        for name in old
        if old[name] != new.get(name)
    ]


def changes_of_data(old: Json, new: Json) -> list[str]:
    def identity(entry: Any) -> str | None:
        return entry and (
            f"a share of {entry['share']}" if "share" in entry else f"SHA-256 {entry['sha256'][:12]}"
        )

    before, now = ({title: identity(parts[name]) for name, title in _PARTS.items()} for parts in (old, new))
    return _changes("the", before, now)


def changes_of_run(old: Json, new: Json) -> list[str]:
    """Differences of data, network and settings."""
    fixed = {name: value for name, value in old["settings"].items() if name not in _FREE}
    changes = changes_of_data(old["data"], new["data"]) + _changes("the setting", fixed, new["settings"])
    if old["network"] != new["network"]:
        changes.append("the network (net) is another")
    if old["initial_sha256"] != new["initial_sha256"]:
        changes.append("the initial model (init) is another")
    return changes + changes_of_problem(old.get("problem", {}), new.get("problem", {}))


def changes_of_environment(old: Json, new: Json) -> list[str]:
    return _changes("the version of", old["versions"], new["versions"]) + _changes(
        "the device's", old["devices"], new["devices"]
    )


def changes_of_machine(old: Json, new: Json) -> list[str]:
    """Differences that change only the bits."""
    products = {"low_memory": old["settings"].get("low_memory", False)}
    return [
        *(f"{part} has been revised since" for part in old["revised"]),
        *changes_of_environment(old, new),
        *_changes("the setting", products, new["settings"]),
        *_changes("the set of", {"kernels": old["backend"]["kernels"]}, new["backend"]),
    ]
