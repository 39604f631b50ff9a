"""How an option is declared, and how its value is read from text."""

import dataclasses
import functools
import math
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple

from simplenn_jax.base.errors import InputError, check_choice


class Several(NamedTuple):
    """The kind of an option with a value of type `each` for each of `names`; or without names, any number."""

    each: type
    names: tuple[str, ...] = ()


SHAPE = Several(int, ("H", "W", "C"))
SIZE = Several(int, ("H", "W"))
TEXTS = Several(str)
Kind = type | Several
_KINDS: dict[Any, str] = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    tuple: "a list",
    SHAPE: "H W C",
    SIZE: "H W",
    TEXTS: "text, or a list of texts",
}


class Flag(NamedTuple):
    kind: Kind
    help: str
    default: str  # In words, for the help. It is empty for a flag that is off unless it is given.
    field: str  # The dataclass field that holds the value.


def option(
    default: Any,
    help: str,
    *,
    flag: str | None = None,
    kind: Kind | None = None,
    shown: str | None = None,
    **field: Any,
) -> Any:
    """A dataclass field that is also a flag, a keyword of `train`, a key of a sweep and a recorded setting.

    The flag has the field's name and the first type of its annotation, unless `flag` and `kind` differ.
    The help gives the default, or the words `shown` in its place.
    """
    if shown is None:
        shown = "" if default is None or default is False else str(default).removesuffix(".0")
    about = {"help": help, "flag": flag, "kind": kind, "shown": shown}
    return dataclasses.field(default=default, metadata=about, **field)


@functools.cache
def flags_declared(cls: type) -> dict[str, Flag]:
    """The options of a dataclass by flag: its fields made by `option`, or else of a plain type."""
    flags, types = {}, typing.get_type_hints(cls)
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        about = field.metadata
        kind = about.get("kind") or (*typing.get_args(types[field.name]), types[field.name])[0]
        if kind in _KINDS:
            flag = Flag(kind, about.get("help", ""), about.get("shown", ""), field.name)
            flags[about.get("flag") or field.name] = flag
    return flags


def flag_values(holder: Any) -> dict[str, Any]:
    """The value of each option of a dataclass, as JSON takes it."""
    values = {}
    for name, flag in flags_declared(type(holder)).items():
        value = vars(holder)[flag.field]
        values[name] = int(value) if flag.kind is int and isinstance(value, bool) else for_json(value)
    return values


def with_values(holder: Any, flags: Mapping[str, Any]) -> Any:
    """A copy of a dataclass with those of `flags` that are its options."""
    changes = {f.field: flags[name] for name, f in flags_declared(type(holder)).items() if name in flags}
    return dataclasses.replace(holder, **changes) if changes else holder


def parse_number(value: Any) -> float:
    """A number as simpleNN's options take it: 0.5, 2/3 or inf."""
    above, slash, below = str(value).partition("/")
    return float(above) / (float(below) if slash else 1)


def _whole(value: Any) -> int:
    if not parse_number(value).is_integer():
        raise ValueError(value)
    return int(parse_number(value))


def _convert(kind: Kind, value: Any) -> Any:
    if isinstance(kind, Several):
        values = value if isinstance(value, list | tuple) else [value]
        if kind.names and len(values) != len(kind.names):
            raise ValueError(value)
        return tuple(_convert(kind.each, each) for each in values)
    if kind is tuple:
        return tuple(value)
    if kind is bool:
        return {True: True, False: False}[value]
    if isinstance(value, list | dict):
        raise TypeError(value)
    return {int: _whole, float: parse_number, str: str}[kind](value)


def read_flags(given: Mapping[str, Any], known: Mapping[str, Flag]) -> dict[str, Any]:
    """Typed values under their names in `known`. None counts as not given."""
    flags = {}
    for spelling, value in given.items():
        name = spelling.replace("-", "_")
        check_choice("option", name, known)
        kind = known[name].kind
        if isinstance(value, str) and not value.strip():  # As a path it would be the current folder.
            raise InputError(f"{name} is empty; give it a value or leave it out")
        try:
            if value is not None:
                flags[name] = _convert(kind, value)
        except (ValueError, TypeError, KeyError, ZeroDivisionError):
            raise InputError(f"{name} must be {_KINDS[kind]}, not {value!r}") from None
    return flags


def for_json(value: Any) -> Any:
    """JSON has no infinity, so it is written as text, which `read_flags` takes back."""
    value = value.item() if hasattr(value, "item") else value
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
