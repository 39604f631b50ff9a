"""Facts about this machine. Nothing here imports JAX."""

import os
import platform
from pathlib import Path
from typing import NamedTuple

from simplenn_jax.base.cgroups import core_quotas


def cache_folder() -> Path:
    """Where compiled programs and named data sets are kept."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SIMPLENN_CACHE") or home / "simplenn-jax")


def usable_cores() -> int:
    """The cores that this process may run on, within the quotas of its control groups."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *core_quotas()])


def share_of_mappings() -> float:
    """How many memory mappings this process has, over the most that Linux allows. Elsewhere it is 0."""
    limit = Path("/proc/sys/vm/max_map_count")
    if not limit.exists():
        return 0.0
    return Path("/proc/self/maps").read_bytes().count(b"\n") / int(limit.read_text())


class Processor(NamedTuple):
    name: str
    flags: frozenset[str]


def processor() -> Processor:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    facts = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    flags = facts.get("flags") or facts.get("Features", "")
    return Processor(facts.get("model name", platform.machine()), frozenset(flags.split()))
