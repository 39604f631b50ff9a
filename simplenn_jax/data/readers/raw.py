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
# Where file servers and desktops keep previews and deleted files.
_SYSTEM_FOLDERS = {"@eadir", "@__thumb", "@recycle", "#recycle", "#snapshot", "$recycle.bin", "__pycache__"}
_OTHER_FORMATS = {
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"SQLite format": "an SQLite database",
    b"PK\x03\x04": "a workbook or a PyTorch file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"7z\xbc\xaf": "a 7z archive",
    b"Rar!": "a RAR archive",
    **dict.fromkeys((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "a pickle"),
}


class Like(NamedTuple):
    """What reading the training data settled, and other data for the same model must follow."""

    storage: str | None = None  # Flat "rows", "arrays" or image "files".
    shape: Dim | None = None  # What image files are brought to.
    depth: int | None = None  # The value of white in image files.

    @staticmethod
    def of(recorded: Sequence[Any]) -> "Like":
        like = Like(*recorded)
        return like._replace(shape=like.shape and tuple(like.shape))


class Choices(NamedTuple):
    """The user's answers where a file is ambiguous; see `load_dataset`."""

    x_key: str | None = None
    y_key: str | None = None
    label_column: tuple[str, ...] = ()
    index_base: int | None = None
    labelled: bool = True
    dim: Dim | None = None
    resize: Any = None
    like: Like = Like()
    pixel_order: str = "row"
    file_column: str | None = None
    split_column: str | None = None
    table: str | None = None
    crop: bool = True
    task: str | None = None
    split_by: str | None = None

    @property
    def is_for_a_model(self) -> bool:
        """Whether the images are to be labelled, so that doubtful labels can be done without."""
        return not self.labelled and self.like.shape is not None

    @property
    def trains(self) -> bool:
        """Whether the labels may become the classes of a model."""
        return self.like.storage is None and not self.is_for_a_model

    def turns(self, storage: str) -> bool:
        """Whether images that are not flat rows are to be transposed."""
        return self.pixel_order == "column" and self.like.storage in (None, storage)


class Raw(NamedTuple):
    """Arrays as stored. `narrow` is as for `clean_images`; `index_base` is that of a LIBSVM file."""

    x: Any
    y: Any  # An array; or `Labels`, where a table has told their kind.
    test: "Raw | None" = None
    narrow: str = "refuse"
    index_base: int | None = None
    val: "Raw | None" = None
    # For image files: their names, the value of white, and whether they were brought to another size.
    names: Any = None
    depth: int | None = None
    resized: bool = False
    beside: tuple[Path, ...] = ()  # Other files or folders that were read.
    groups: Any = None


def with_parts(parts: Mapping[str, Raw]) -> Raw:
    """From "train", "val" and "test". A part that stands alone is the data itself."""
    if len(parts) == 1:
        return next(iter(parts.values()))
    if "train" not in parts:
        raise InputError("it has a validation and a test part, but no training part")
    return parts["train"]._replace(val=parts.get("val"), test=parts.get("test"))


def is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX")) and name.casefold() not in _SYSTEM_FOLDERS


def refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(40).startswith(b"version https://git-lfs"):
            raise InputError("it is a Git LFS pointer, and not the file itself; run `git lfs pull`")


def refuse_other_formats(path: Path) -> None:
    """By name, so that none is taken for text in a wrong encoding."""
    with path.open("rb") as file:
        start = file.read(16)
    for sign, name in _OTHER_FORMATS.items():
        if start.startswith(sign):
            raise InputError(f"it is {name}, which we do not read; save it as image files, CSV or .npz")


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
