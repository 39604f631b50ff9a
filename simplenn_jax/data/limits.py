"""Limits of size, checked before memory is taken."""

import math
from collections.abc import Iterable
from pathlib import Path

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.sizes import format_size, host_free

MAX_INSTANCES = 2**30
MAX_IMAGE_VALUES = 2**24
MAX_PHOTO_PIXELS = 2**27
MAX_FILES = 2**22
MAX_LINE = 2**24
# A compressed file may expand to this many times its size, and in any case to the floor.
MAX_EXPANSION, EXPANSION_FLOOR = 200, 2**25


def expansion_limit(path: Path) -> int:
    return max(EXPANSION_FLOOR, MAX_EXPANSION * path.stat().st_size)


def check_room(shape: Iterable[int], itemsize: int, what: str = "its data") -> None:
    """Refuse an array above a third of the free memory: loading holds up to three copies."""
    sizes = [int(size) for size in shape]
    need, limit = math.prod(sizes) * itemsize, host_free() // 3
    if need > limit:
        raise InputError(
            f"{what} ({' x '.join(map(str, sizes))}) needs {format_size(need)}, above the limit of "
            f"{format_size(limit)}, a third of the free memory; use a smaller file or a larger machine"
        )
