"""The error for bad input, and the checks that raise it."""

import contextlib
import difflib
import logging
import math
import numbers
import warnings
from collections.abc import Iterable, Iterator
from typing import Any


class InputError(ValueError):
    """A file, option or argument was refused. The message names the cause and the mend."""


class InputWarning(UserWarning):
    """Input that was accepted, but may not be what was meant."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


def warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=3)


def notice(message: str) -> None:
    """Say what was inferred. The command line shows it; in Python, turn on logging at level INFO."""
    logging.getLogger("simplenn_jax").info("%s", message)


@contextlib.contextmanager
def naming(source: object) -> Iterator[None]:
    """Put the file's name before any refusal, and refuse a file that cannot be read."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{source}: it is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"{source}: {error.strerror or error}") from error


def check_int(name: str, value: Any, least: int = 1, most: int = 2**31 - 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}")


def check_real(name: str, value: Any, interval: str) -> None:
    """Refuse a value outside `interval`, which is written as in mathematics: "(0, inf]"."""
    low, high = map(float, interval[1:-1].split(","))
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    number = float(value) if real else math.nan
    above = number > low or (interval[0] == "[" and number == low)
    below = number < high or (interval[-1] == "]" and number == high)
    if not (above and below):
        raise InputError(f"{name} must be a number in {interval}, not {value!r}")


def check_switch(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r}")


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    known = list(choices)
    if value not in known:
        names = [str(choice) for choice in known]
        close = difflib.get_close_matches(str(value), names, n=1)
        mend = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}"
        raise InputError(f"unknown {name} {value!r}; {mend}")
