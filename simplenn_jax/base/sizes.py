"""Amounts of memory as text, and the memory that the host has free."""

import contextlib
import re
from pathlib import Path

import psutil

from simplenn_jax.base.errors import InputError

_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


def parse_size(size: str | int) -> int:
    """Bytes from "2GB", "1.5 GiB", "800m" or a count. GB is 2^30."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([KMGT])I?)?B?", str(size).strip().upper())
    if not match or float(match[1]) == 0:
        raise InputError(f"memory must be a size such as 2GB or 800MB, not {size!r}")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def format_size(size: float) -> str:
    unit = max(
        (unit for unit, bytes_ in _UNITS.items() if size >= bytes_), key=_UNITS.__getitem__, default=""
    )
    value = size / _UNITS[unit]
    return f"{value:.3g} {unit}B" if value < 999 else f"{value:.0f} {unit}B"


def _container_free(root: Path) -> int | None:
    for names in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):  # No such controller, or a limit of "max".
            limit, used, stat = ((root / name).read_text() for name in names)
            cache = re.search(r"^inactive_file (\d+)", stat, re.MULTILINE)
            return int(limit) - int(used) + (int(cache[1]) if cache else 0)
    return None


def host_free(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Bytes that this process can still take: the least that machine, container and ulimit allow."""
    limits = [psutil.virtual_memory().available, _container_free(cgroup)]
    if psutil.LINUX:
        process = psutil.Process()
        cap = process.rlimit(psutil.RLIMIT_AS)[0]
        limits.append(None if cap == psutil.RLIM_INFINITY else cap - process.memory_info().vms)
    return max(0, min(limit for limit in limits if limit is not None))
