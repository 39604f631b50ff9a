"""The options that commands share, and their spellings."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from simplenn_jax.base.errors import InputError, notice
from simplenn_jax.cli.declared import FLAGS
from simplenn_jax.config.options import read_flags
from simplenn_jax.runs.inputs import INPUTS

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
_METAVARS = {int: "N", float: "X", str: "TEXT", tuple: "H W C", list: "H W"}


def hidden(name: str) -> Any:
    return typer.Option(name, hidden=True)


def with_flags(names: Iterable[str] = FLAGS) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command's `**given` an option for each of these flags. Pass it to `flags_of`."""

    def parameter(name: str) -> inspect.Parameter:
        kind, about, _ = FLAGS[name]
        spellings = [f"--{name}/--no_{name}" if kind is bool else f"--{name}", *_ALIASES.get(name, [])]
        option = typer.Option(*spellings, help=about, metavar=_METAVARS.get(kind), show_default=False)
        annotation = {
            bool: bool | None,
            tuple: tuple[str, str, str] | None,
            list: tuple[str, str] | None,
        }.get(kind, str | None)
        # The prefix makes `lambda` a valid name.
        return inspect.Parameter(
            f"flag_{name.lower()}",
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[annotation, option],
        )

    def decorate(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        command.__signature__ = inspect.Signature([*own, *map(parameter, names)])
        command.__annotations__ = {p.name: p.annotation for p in command.__signature__.parameters.values()}
        return command

    return decorate


def flags_of(given: dict[str, Any], data: str | None = None) -> dict[str, Any]:
    """The flags that the user gave, typed."""
    values = {name: given.get(f"flag_{name.lower()}") for name in FLAGS}
    values = {name: None if value in ("", ()) else value for name, value in values.items()}
    for name in ("solver", "loss"):
        values[name] = _VALUES.get(values[name] or "", values[name])
    return read_flags(values | {"data": data}, FLAGS | INPUTS)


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
