"""Reading a run's data from where it was named, or from where the run recorded it."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from simplenn_jax.base.errors import InputError
from simplenn_jax.config.config import Config
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.data.images import check_dim
from simplenn_jax.data.kinds import KINDS
from simplenn_jax.data.load import SAMPLE
from simplenn_jax.data.readers.raw import Like
from simplenn_jax.data.resizing import Size, SizeRule
from simplenn_jax.store.networks import declared_input, is_network_file
from simplenn_jax.store.record import Recorded
from simplenn_jax.trained.model import Model

Reader = Callable[..., Dataset]


class Parts(NamedTuple):
    """As the user gave them. None stands for the data's own part, and False for none at all."""

    data: Dataset
    val: Dataset | float | Literal[False] | None  # A float is the share to hold out.
    test: Dataset | Literal[False] | None


def _understood(name: str, source: Any) -> Any:
    """Text that names no file may be a share of the data, or "none". Any other comes back as a path."""
    if name == "val" and isinstance(source, str) and not Path(source).exists():
        if source.lower() == "none":
            return False
        try:
            return float(source)
        except ValueError:
            pass
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, Dataset | None) or (name == "val" and isinstance(source, float)):
        return source
    raise InputError(
        f"{name} must be a path, or come from load_dataset or Dataset(images, labels), "
        f"not {type(source).__name__}"
    )


def _sources(config: Config) -> dict[str, Any]:
    return {name: _understood(name, getattr(config.sources, name)) for name in Parts._fields}


def _given_arguments(config: Config) -> dict[str, Any]:
    return {name: value for name, value in vars(config.reading).items() if value is not None}


def _arguments(config: Config, init: Model | None, size: Size | SizeRule | None) -> dict[str, Any]:
    """Of `load_dataset`. A network that has a shape brings image files to it."""
    arguments = {"resize": size, "crop": config.images.crop}
    if config.learning.task in KINDS:
        arguments["task"] = config.learning.task
    net = config.sources.net
    if shape := init.net.input_shape if init else is_network_file(net) and declared_input(net):
        depth = Like.of(init.reading_of_new_data["like"]).depth if init else None
        arguments |= {"dim": None if size else check_dim(shape), "like": Like(None, check_dim(shape), depth)}
    return arguments | _given_arguments(config)


def _read_alike(sources: dict[str, Any], arguments: dict[str, Any], read: Reader) -> dict[str, Any]:
    """The validation and test data are read as the training data was."""
    path = sources["data"]
    data = path if isinstance(path, Dataset) else read(path, **arguments)
    alike = arguments | {key: (data.source or {}).get(key) for key in ("dim", "resize", "crop")}
    alike["task"] = data.task
    alike["like"] = (data.source or {}).get("like", ())
    folders = [Path(), *data.inputs, *(file.parent for file in data.inputs)]
    for key in ("y_key", "table"):  # A file of labels belongs to the training images alone.
        if key in alike and any((folder / arguments[key]).is_file() for folder in folders):
            del alike[key]
    parts = {
        name: read(source, **alike, part=name) if isinstance(source, str) else source
        for name, source in (sources | {"data": data}).items()
    }
    bases = {(part.source or {}).get("index_base") for part in parts.values() if isinstance(part, Dataset)}
    # LIBSVM files share a base, which only a 0 can prove.
    if {0, 1} <= bases and "index_base" not in arguments:
        return _read_alike(sources, arguments | {"index_base": 0}, read)
    return parts


def read_parts(config: Config, init: Model | None, size: Size | SizeRule | None, read: Reader) -> Parts:
    sources = _sources(config)
    if isinstance(sources["data"], Dataset) and (unused := _given_arguments(config)):
        raise InputError(f"the data has been read already; give {min(unused)} to load_dataset")
    sources["data"] = SAMPLE if sources["data"] is None else sources["data"]
    return Parts(**_read_alike(sources, _arguments(config, init, size), read))


def reread_parts(config: Config, recorded: Recorded, read: Reader) -> Parts:
    """What `config` names takes the place of what the run recorded. A part that it lacked stays out."""
    entries, read = recorded.record["data"], functools.cache(read)

    def part(name: str, source: Any) -> Any:
        entry = entries[name] or {}
        if source is None and (not entry or entry.get("own") or "share" in entry):
            return entry.get("share", None if entry else False)
        if source is None and not entry["source"]:
            raise InputError(
                f"its {name} came from Python; pass it again, or save it and give that as --{name}"
            )
        if source is not None and not isinstance(source, str):
            return source
        arguments = entry.get("source") or entries["data"]["source"] or {}
        arguments = arguments | _given_arguments(config) | ({"path": source} if source else {})
        if Path(arguments["path"]).is_absolute() and not Path(arguments["path"]).exists():
            raise InputError(f"its {name} has moved from {arguments['path']}; give its new place")
        arguments = {
            key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()
        }
        arguments["like"] = Like.of(arguments.get("like", ()))
        return read(**arguments if name == "data" else {"part": "test"} | arguments)

    return Parts(*(part(name, source) for name, source in _sources(config).items()))
