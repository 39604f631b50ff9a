"""Zip and tar archives, which are unpacked once into the cache."""

import functools
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import IO, Any

import filelock

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.mapped import check_disk
from simplenn_jax.base.sizes import format_size
from simplenn_jax.data.limits import MAX_FILES, expansion_limit
from simplenn_jax.data.readers.raw import inner_suffix, is_visible
from simplenn_jax.data.store import entry, identity

# A file's name and size, and a function that unpacks it into a folder.
Member = tuple[str, int, Callable[[Path], Any]]
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


def is_archive(path: Path) -> bool:
    return path.is_file() and inner_suffix(path) in (".zip", ".tar", ".tgz", ".tbz2", ".txz")


def _link(name: str) -> InputError:
    return InputError(f"its entry {name!r} is a link, which may lead outside it; unpack it yourself")


def _opened_zip(file: IO[bytes]) -> zipfile.ZipFile:
    """The format says that unmarked names are in code page 437, but macOS and Linux write them in UTF-8."""
    try:
        return zipfile.ZipFile(file, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(file)


def _zip_members(file: IO[bytes]) -> Iterator[Member]:
    archive = _opened_zip(file)
    for info in archive.infolist():
        if info.flag_bits & 1:
            raise InputError("it is encrypted; unpack it yourself")
        if stat.S_ISLNK(info.external_attr >> 16):
            raise _link(info.filename)
        if info.compress_type not in _ZIP_METHODS:
            method = "Deflate64" if info.compress_type == 9 else f"method {info.compress_type}"
            raise InputError(f"it is compressed by {method}, which Python cannot read; unpack it yourself")
        info.filename = info.filename.replace("\\", "/")  # As some programs on Windows write it.
        yield info.filename, info.file_size, functools.partial(archive.extract, info)


def _tar_members(file: IO[bytes]) -> Iterator[Member]:
    with tarfile.open(fileobj=file) as tar:
        for member in tar:
            if not (member.isfile() or member.isdir()):
                raise _link(member.name)
            yield member.name, member.size, functools.partial(tar.extract, member, filter="data")


def _unpack(path: Path, folder: Path) -> None:
    limit, total = expansion_limit(path), 0
    members = _zip_members if inner_suffix(path) == ".zip" else _tar_members
    with path.open("rb") as file:
        for count, (name, size, extract) in enumerate(members(file), 1):
            place = PureWindowsPath(name)  # It knows both kinds of slash, and drives.
            if place.anchor or ".." in place.parts:
                raise InputError(f"its entry {name!r} names a path outside the archive")
            if (total := total + size) > limit or count > MAX_FILES:
                most = f"{format_size(limit)} or {MAX_FILES} files"
                raise InputError(f"it unpacks past the limit of {most}; if you trust it, unpack it yourself")
            check_disk(folder, size)
            extract(folder)


def unpacked(path: Path) -> Path:
    """The archive's one file, or else the folder that holds its content."""
    folder = entry("archives", identity(path), "utf-8")
    content, partial = folder / "content", folder / "partial"
    with filelock.FileLock(folder / "lock"):
        if not content.exists():
            shutil.rmtree(partial, ignore_errors=True)
            try:
                partial.mkdir()
                _unpack(path, partial)
                partial.rename(content)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    while content.is_dir() and len(inside := [p for p in content.iterdir() if is_visible(p.name)]) == 1:
        content = inside[0]
    return content
