"""Facts about this machine. Nothing here imports JAX."""

import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from simplenn_jax.base.cgroups import core_quotas

_ARM_IDENTITY = ("CPU implementer", "CPU part")


def _sysctl(name: str) -> str:
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()


def usable_cores() -> int:
    """The cores that this process may run on, within the quotas of its control groups.

    Apple's efficiency cores are left out, because each device gets an equal share of the work.
    """
    if sys.platform == "darwin" and (fast := _sysctl("hw.perflevel0.logicalcpu")):
        return int(fast)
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


def processor(info: Path = Path("/proc/cpuinfo")) -> Processor:
    if sys.platform == "darwin":
        return Processor(_sysctl("machdep.cpu.brand_string"), frozenset())
    lines = info.read_text().splitlines() if info.exists() else []
    facts = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    # Linux gives an Arm chip no name, but numbers for its maker and its design.
    numbered = " ".join([platform.machine(), *(facts[key] for key in _ARM_IDENTITY if key in facts)])
    flags = facts.get("flags") or facts.get("Features", "")
    return Processor(facts.get("model name", numbered), frozenset(flags.split()))
