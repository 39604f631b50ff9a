"""The user's cache folder, which holds decoded images, compiled programs and the machine's speed."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SIMPLENN_CACHE") or home / "simplenn-jax")


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="simplenn-")


def private_folder(name: str) -> Path:
    """A folder of the cache that no other user can open; failing that, one that ends with this process."""
    folder = cache_folder() / name
    with contextlib.suppress(OSError):
        cache_folder().mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)
        if os.access(folder, os.W_OK):
            return folder
    folder = Path(_temporary_folder().name, name)
    folder.mkdir(exist_ok=True)
    return folder
