"""Amounts of memory as text, and the memory that the host has free."""

import re

import psutil

from simplenn_jax.base.cgroups import memory_left
from simplenn_jax.base.errors import InputError

_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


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


def host_free() -> int:
    """Bytes that this process can still take: the least that machine, control groups and ulimit allow."""
    limits = [psutil.virtual_memory().available, *memory_left()]
    if psutil.LINUX:
        process = psutil.Process()
        if (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            limits.append(cap - process.memory_info().vms)
    return max(0, min(limits))
