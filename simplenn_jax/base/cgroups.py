"""The limits that Linux's control groups put on this process, as containers and Slurm set them."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
# The limit, the use, and the line of memory.stat with the cache that can be dropped; for version 2 and 1.
_MEMORY = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
# The files that hold a quota and then its period.
_CPU = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """The process's own groups and all their parents, since a limit on any of them binds.

    In a container only the top may exist, which is then the container's own group.
    """
    listing = root / "proc/self/cgroup"
    for line in listing.read_text(errors="surrogateescape").splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, own = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def memory_left(root: Path = _ROOT) -> list[int]:
    """The bytes that each limit still allows."""
    found = []
    for group in _groups("memory", root):
        for limit, used, cache in _MEMORY:
            with contextlib.suppress(OSError, ValueError):  # No such file, or a limit of "max".
                left = int((group / limit).read_text()) - int((group / used).read_text())
                dropped = re.findall(rf"^{cache} (\d+)", (group / "memory.stat").read_text(), re.MULTILINE)
                found.append(left + sum(map(int, dropped)))
    return found


def core_quotas(root: Path = _ROOT) -> list[int]:
    """The whole cores that each quota allows."""
    found = []
    for group in _groups("cpu", root):
        for names in _CPU:
            with contextlib.suppress(OSError, ValueError):  # No such file, or a quota of "max".
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                found += [max(1, quota // period)] if quota > 0 else []
    return found
