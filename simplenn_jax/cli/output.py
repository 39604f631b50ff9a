"""Printing. Results go to standard output and the rest to standard error; a user's text stays text."""

import contextlib
import json
import logging
import os
import sys
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO


def plain(text: object) -> str:
    """Control characters are shown as escapes, so that no label or file name can steer a terminal."""
    return "".join(
        c if c.isprintable() or unicodedata.category(c) == "Zs" else c.encode("unicode_escape").decode()
        for c in str(text)
    )


@contextlib.contextmanager
def _read_or_not(stream: TextIO) -> Iterator[None]:
    try:
        yield
        stream.flush()
    except BrokenPipeError:
        # The reader has gone, as `head` does. That must not end a run, now or at the last flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _write(line: str, stream: TextIO) -> None:
    from tqdm import tqdm  # Here, because it would slow --help.

    with _read_or_not(stream):
        encoding = stream.encoding or "utf-8"
        tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding), stream)


def say_file(lines: Iterable[bytes]) -> None:
    """A file's lines in UTF-8. A pipe gets them as they are."""
    if sys.stdout.isatty():
        for line in lines:
            say(line.decode(errors="surrogateescape").removesuffix("\n"))
        return
    with _read_or_not(sys.stdout):
        sys.stdout.buffer.writelines(lines)


def say(text: object) -> None:
    _write(plain(text), sys.stdout)


def tell(text: object) -> None:
    _write(plain(text), sys.stderr)


def say_json(content: Any) -> None:
    _write(json.dumps(content, indent=1), sys.stdout)


def say_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """The first column is aligned left and the others right. No line is wrapped or cut."""
    cells = [[plain("" if cell is None else cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        say("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip())


def percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.2f}%"


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(record.getMessage())


def show_notices() -> None:
    logger = logging.getLogger("simplenn_jax")
    logger.handlers, logger.propagate = [_Notices()], False
    logger.setLevel(logging.INFO)
    warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
