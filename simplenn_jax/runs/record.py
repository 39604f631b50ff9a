"""config.json: what a run was, and how two such records differ."""

import importlib.metadata
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from simplenn_jax.data.dataset import Dataset, sha256

# These end a run or constrain its plan, and do not change its trajectory.
_FREE = ("iter_max", "epoch_max", "time_max", "memory")


def describe_data(data: Dataset) -> dict[str, Any]:
    return {"sha256": sha256(data), "count": len(data), "source": data.source}


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next(
        (line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine()
    )


def environment() -> dict[str, Any]:
    """What can change the bits of a run besides its settings and data."""
    versions = {
        name: importlib.metadata.version(name) for name in ("simplenn-jax", "jax", "jaxlib", "optax", "numpy")
    }
    device = jax.devices()[0]
    devices = {
        "platform": device.platform,
        "kind": _processor() if device.platform == "cpu" else device.device_kind,
        "processes": jax.process_count(),
        "matmul_precision": jax.config.values["jax_default_matmul_precision"] or "highest",
        "xla_flags": sorted(os.environ.get("XLA_FLAGS", "").split()),
    }
    return {"versions": versions | {"python": platform.python_version()}, "devices": devices}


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
    return changes


def changes_of_machine(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    versions = _changes("the version of", old["versions"], new["versions"])
    return versions + _changes("the device's", old["devices"], new["devices"])
