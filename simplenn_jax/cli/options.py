"""The options that commands share, and their spellings."""

import inspect
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
import typer.core

from simplenn_jax.base.errors import InputError, notice
from simplenn_jax.config.groups import Hardware, Images, Learning, Limits, Reading, Sources, Transfer
from simplenn_jax.config.options import Flag, Several, flags_declared, read_flags
from simplenn_jax.config.solvers import (
    FastNewtonOptions,
    LevenbergMarquardtOptions,
    NewtonOptions,
    SGDOptions,
)

# In the order of the help, with the common ones first.
_GROUPS = {
    "Data and network": Sources,
    "When to stop": Limits,
    "Starting from a trained network": Transfer,
    "What is learnt": Learning,
    "Images and augmentation": Images,
    "Reading DATA": Reading,
    "Devices, memory and precision": Hardware,
    "newton": NewtonOptions,
    "fast-newton": FastNewtonOptions,
    "levenberg-marquardt": LevenbergMarquardtOptions,
    "sgd and adam": SGDOptions,
}
FLAGS: dict[str, Flag] = {}
_TITLES: dict[str, str] = {}
for _title, _group in _GROUPS.items():
    for _name, _flag in flags_declared(_group).items():
        FLAGS.setdefault(_name, _flag)
        _TITLES.setdefault(_name, _title)
READING = tuple(flags_declared(Reading))

Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a file of another kind, unless it is an input.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
RunFolder = Annotated[Path, typer.Argument(help="A run folder.")]
Moved = Annotated[str | None, typer.Option(help="The new place of this part of the data, if it has moved.")]
Data = Annotated[
    str | None,
    typer.Argument(
        help="A file, a folder, or mnist, fashion-mnist, cifar10 or svhn. Default: the packaged sample.",
        metavar="[DATA]",
        show_default=False,
    ),
]

# The TensorFlow scripts' spellings.
_ALIASES = {"val": ["--val_set"], "test": ["--test_set"], "solver": ["--optim", "-optim"]}
_VALUES = {
    "NewtonCG": "newton",
    "SGD": "sgd",
    "Adam": "adam",
    "MSELoss": "mse",
    "CrossEntropy": "cross-entropy",
}
_METAVARS = {int: "N", float: "X", str: "TEXT"}


class GroupedCommand(typer.core.TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if entry := parameter.get_help_record(ctx):
                plain = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or plain, []).append(entry)
        for title, entries in sections.items():
            if entries:
                with formatter.section(title):
                    formatter.write_dl(entries)


def hidden(name: str) -> Any:
    return typer.Option(name, hidden=True)


def _parameter(name: str, default: str, is_listed: bool) -> inspect.Parameter:
    kind, about, *_ = FLAGS[name]
    annotation, metavar = (bool if kind is bool else str), _METAVARS.get(kind)
    if isinstance(kind, Several):
        annotation = tuple[(str,) * len(kind.names)] if kind.names else list[str]
        metavar = " ".join(kind.names) or "TEXT"
    option = typer.Option(
        f"--{name}/--no_{name}" if kind is bool else f"--{name}",
        *_ALIASES.get(name, []),
        help=f"{about} Default: {default}." if default else about,
        metavar=metavar,
        show_default=False,
        hidden=not is_listed,
        rich_help_panel=_TITLES[name],
    )
    # The prefix makes `lambda` a valid name.
    return inspect.Parameter(
        f"flag_{name.lower()}",
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[annotation | None, option],  # pyright: ignore[reportOperatorIssue]
    )


def with_flags(
    names: Collection[str] = FLAGS, listed: Collection[str] = FLAGS, defaults: Mapping[str, str] | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command's `**given` an option for each of `names`. Pass it to `flags_of`.

    The help shows those that are `listed`, with these `defaults` in place of their own.
    """
    shown = {name: flag.default for name, flag in FLAGS.items()} | dict(defaults or {})

    def decorate(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        added = [_parameter(name, shown[name], name in listed) for name in names if name != "data"]
        command.__signature__ = inspect.Signature([*own, *added])
        command.__annotations__ = {p.name: p.annotation for p in command.__signature__.parameters.values()}
        return command

    return decorate


def flags_of(given: dict[str, Any], data: str | None = None) -> dict[str, Any]:
    """The flags that the user gave, typed."""
    values = {name: given.get(f"flag_{name.lower()}") for name in FLAGS}
    values = {name: None if value in ("", (), []) else value for name, value in values.items()}
    for name in ("solver", "loss"):
        values[name] = _VALUES.get(values[name] or "", values[name])
    return read_flags(values | {"data": data}, FLAGS)


def one_of(name: str, *values: str | None) -> str | None:
    """An argument that also has a flag of the TensorFlow scripts."""
    given = [value for value in values if value is not None]
    if len(given) > 1:
        raise InputError(f"{name} is given twice: {' and '.join(given)}")
    return given[0] if given else None


def ignored(flag: str, value: Any, reason: str) -> None:
    if value:
        notice(f"{flag} has no effect here: {reason}")


def respell(arguments: list[str]) -> list[str]:
    """In a flag's name, `-` is `_`."""
    parts = (argument.partition("=") for argument in arguments)
    return [
        f"--{name[2:].replace('-', '_')}{sign}{value}" if name[:2] == "--" else name + sign + value
        for name, sign, value in parts
    ]
