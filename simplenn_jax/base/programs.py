"""Looking after the folder in which JAX keeps compiled programs."""

import contextlib
from pathlib import Path

_MOST_PROGRAM_BYTES = 2**31


def _is_whole(program: Path) -> bool:
    from jax._src.compilation_cache import decompress_executable

    try:
        return bool(decompress_executable(program.read_bytes()))
    except Exception:  # JAX takes one of three libraries, and each has errors of its own.
        return False


def tidy_programs(folder: Path) -> None:
    """Remove the compiled programs that were cut off, and the least recently used beyond 2 GB.

    JAX writes an entry in place and never replaces it. Its own limit of size fails on a cache that was
    filled without one.
    """
    marker = folder / "checked"
    with contextlib.suppress(OSError):  # The disk is full, or another process is doing the same.
        checked = marker.stat().st_mtime if marker.exists() else 0
        marker.touch()
        programs = {file: file.stat() for file in folder.glob("*-cache")}
        total = 0
        for file, stat in sorted(programs.items(), key=lambda pair: -pair[1].st_atime):
            total += stat.st_size
            if total > _MOST_PROGRAM_BYTES or (stat.st_mtime >= checked and not _is_whole(file)):
                file.unlink()
