"""What readers take and give."""

import bz2
import gzip
import lzma
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.sizes import format_size
from simplenn_jax.data.images import Dim
from simplenn_jax.data.limits import MAX_LINE, expansion_limit

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class Like(NamedTuple):
    """What reading the training data settled, and other data for the same model must follow."""

    storage: str | None = None  # Flat "rows", "arrays" or image "files".
    shape: Dim | None = None  # What image files are brought to.
    depth: int | None = None  # The value of white in image files.
    revision: int = 2  # Of the readers. Runs of format version 1 keep the first.

    @staticmethod
    def of(recorded: Sequence[Any]) -> "Like":
        like = Like(*recorded)
        return like._replace(shape=like.shape and tuple(like.shape))


class Choices(NamedTuple):
    """The user's answers where a file is ambiguous; see `load_dataset`."""

    x_key: str | None = None
    y_key: str | None = None
    label_column: str | None = None
    index_base: int | None = None
    labelled: bool = True
    dim: Dim | None = None
    resize: Any = None
    like: Like = Like()
    pixel_order: str = "row"

    def turns(self, storage: str) -> bool:
        """Whether images that are not flat rows are to be transposed."""
        return self.pixel_order == "column" and self.like.storage in (None, storage)


class Raw(NamedTuple):
    """Arrays as stored. `narrow` is as for `clean_images`; `index_base` is that of a LIBSVM file."""

    x: Any
    y: Any
    test: "Raw | None" = None
    narrow: str = "refuse"
    index_base: int | None = None
    val: "Raw | None" = None
    # For image files: their names, the value of white, and whether they were brought to another size.
    names: Any = None
    depth: int | None = None
    resized: bool = False


def with_parts(parts: Mapping[str, Raw]) -> Raw:
    """From "train", "val" and "test". A part that stands alone is the data itself."""
    if len(parts) == 1:
        return next(iter(parts.values()))
    if "train" not in parts:
        raise InputError("it has a validation and a test part, but no training part")
    return parts["train"]._replace(val=parts.get("val"), test=parts.get("test"))


def is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(40).startswith(b"version https://git-lfs"):
            raise InputError("it is a Git LFS pointer, and not the file itself; run `git lfs pull`")


def inner_suffix(path: Path) -> str:
    """The suffix under any compression."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


def open_file(path: Path, mode: str = "rb", **options: Any) -> IO[Any]:
    return _OPENERS.get(path.suffix.lower(), open)(path, mode, **options)


def text_lines(path: Path) -> Iterator[str]:
    """The lines of a text file, plain or compressed, within the limits of size."""
    limit, seen = expansion_limit(path), 0
    with open_file(path, "rt", encoding="utf-8-sig") as file:
        while line := file.readline(MAX_LINE):
            seen += len(line)
            if len(line) == MAX_LINE:
                raise InputError(f"a line is longer than the limit of {format_size(MAX_LINE)}")
            if seen > limit:
                raise InputError(f"it expands past the limit of {format_size(limit)}; unpack it first")
            yield line
