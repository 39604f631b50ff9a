"""What to train: data, a network and settings, as each door gives them."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.trees import Shape
from simplenn_jax.config.options import read_flags
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.data.images import check_dim
from simplenn_jax.data.load import SAMPLE, load_dataset
from simplenn_jax.data.readers.raw import Like
from simplenn_jax.data.resizing import SizeRule
from simplenn_jax.models.network.description import build
from simplenn_jax.models.network.network import Network
from simplenn_jax.models.network.presets import PRESETS, preset
from simplenn_jax.runs.inputs import READING
from simplenn_jax.solvers.solver import SOLVERS
from simplenn_jax.store.files import INITIAL, check_has_model
from simplenn_jax.store.networks import declared_input, read_network
from simplenn_jax.trained.features import Features
from simplenn_jax.trained.model import Model, load_model
from simplenn_jax.trained.pretrained import load_pretrained
from simplenn_jax.training.settings import Settings, setting_flags

# From the pretrained model, if any, the rule that chooses a size where nothing else does.
Sizing = Callable[[Model | None], SizeRule]


@dataclasses.dataclass(frozen=True)
class Job:
    """`net` may be a preset's name or a file. `init` is also the pretrained model, where there is one.

    `val` is data, the share of `data` to hold out, "none", or by default the data's own part.
    """

    data: Dataset
    net: Network | str | os.PathLike[str] | None
    settings: Settings
    val: Dataset | float | str | None = None
    test: Dataset | None = None
    init: Model | None = None
    features: Features = dataclasses.field(default_factory=Features)

    def with_flags(self, **flags: Any) -> "Job":
        return dataclasses.replace(self, settings=self.settings.with_flags(flags))


def make_job(
    data: Dataset, net: Any, settings: Settings, val: Any = None, test: Any = None, init: Any = None
) -> Job:
    """From the arguments of a Python call."""
    for name, part in (
        ("data", data),
        ("test", test),
        ("val", None if isinstance(val, float) or val == "none" else val),
    ):
        if not isinstance(part, Dataset | None):
            raise InputError(
                f"{name} must come from load_dataset or Dataset(images, labels), not {type(part).__name__}"
            )
    return Job(data, net, settings, val, test, initial_model(settings, init, net))


def initial_model(settings: Settings, init: Any, net: Any) -> Model | None:
    if settings.pretrained is None:
        return init if isinstance(init, Model | None) else load_model(init)
    if init is not None or not isinstance(net, Network | None):
        raise InputError("--pretrained sets the network and its weights, so leave out --init and --net")
    return load_pretrained(settings.pretrained)


def is_network_file(net: Any) -> bool:
    return (
        not isinstance(net, Network | None)
        and net not in PRESETS
        and bool(Path(net).suffix or Path(net).is_file())
    )


def resolve_network(net: Any, dim: Shape | None, classes: int) -> Network:
    if isinstance(net, Network):
        return net
    if is_network_file(net):
        return read_network(net, dim, classes)
    if dim is None:
        raise InputError("the image size is unknown; give --dim H W C")
    return preset(net or "CNN_4layers", dim, classes)


def _instead_of_data(val: str | None) -> float | str | None:
    """A share or "none", unless a file has that name."""
    if val is None or Path(val).exists():
        return None
    try:
        return "none" if val.lower() == "none" else float(val)
    except ValueError:
        return None


def _load_parts(
    flags: Mapping[str, Any], reading: dict[str, Any], load: Callable[..., Dataset]
) -> dict[str, Dataset]:
    data = load(flags.get("data", SAMPLE), **reading)
    paths = {
        part: flags[part]
        for part in ("val", "test")
        if part in flags and _instead_of_data(flags[part]) is None
    }
    alike = reading | {key: (data.source or {})[key] for key in ("dim", "resize", "like")}
    if "y_key" in flags and (Path(flags.get("data", "")).parent / flags["y_key"]).is_file():
        del alike["y_key"]  # A file of labels belongs to the training images alone.
    parts = {part: load(path, **alike, part=part) for part, path in paths.items()}
    bases = {(part.source or {}).get("index_base") for part in (data, *parts.values())}
    if {0, 1} <= bases:  # LIBSVM files share a base, and only an index 0 can prove it.
        return _load_parts(flags, reading | {"index_base": 0}, load)
    return {"data": data} | parts


def _reading(
    flags: Mapping[str, Any], settings: Settings, init: Model | None, sizing: Sizing | None
) -> dict[str, Any]:
    """The arguments of `load_dataset`. A network that has a shape brings image files to it."""
    reading, resize = {name: flags[name] for name in READING if name in flags}, settings.resize
    declared = declared_input(flags["net"]) if is_network_file(flags.get("net")) else None
    shape = init.net.input_shape if init else declared
    if resize is None and sizing and (settings.pretrained or not (shape or "dim" in flags)):
        resize = sizing(init)
    elif resize is None and init and (settings.pretrained or init.reading.get("resize")):
        resize = init.net.input_shape[:2]
    if shape:
        like = Like(None, check_dim(shape), Like.of(init.reading_of_new_data["like"]).depth if init else None)
        reading = {"dim": None if resize else like.shape, "like": like} | reading
    return reading | {"resize": resize}


def job_from_flags(
    flags: Mapping[str, Any], load: Callable[..., Dataset] = load_dataset, sizing: Sizing | None = None
) -> Job:
    settings, net = Settings().with_flags(flags), flags.get("net")
    init = initial_model(settings, flags.get("init"), net)
    parts = _load_parts(flags, _reading(flags, settings, init, sizing), load)
    data, val = parts["data"], parts.get("val", _instead_of_data(flags.get("val")))
    settings = dataclasses.replace(settings, resize=(data.source or {})["resize"] or settings.resize)
    return Job(data, net, settings, val, parts.get("test"), init)


def recorded_settings(config: Mapping[str, Any]) -> Settings:
    flags = config["settings"]
    if flags["solver"] not in SOLVERS:
        raise InputError(f"the run's solver is {flags['solver']}; import its class, and go on from Python")
    return Settings().with_flags(read_flags(flags, setting_flags()))


def recorded_job(folder: Path, config: Mapping[str, Any], flags: Mapping[str, Any], **given: Any) -> Job:
    """The job of a run folder. `flags`, and any `given` data, val or test, replace what it recorded."""
    check_has_model(folder)
    settings = recorded_settings(config)
    if flags.get("solver", settings.solver.name) != settings.solver.name:
        raise InputError(f"{folder}: its solver is {settings.solver.name}, not {flags['solver']}")
    settings = settings.with_flags({**flags, "solver": settings.solver})
    load = functools.cache(load_dataset)

    def part(name: str) -> Any:
        entry = config["data"][name] or {}
        if given.get(name) is not None or (not entry and name not in flags):
            return given.get(name)
        if instead := _instead_of_data(flags[name]) if name in flags else entry.get("share"):
            return instead
        if name not in flags and entry.get("own"):
            return None
        source = entry.get("source") or config["data"]["data"]["source"] or {}
        if name not in flags and not entry.get("source"):
            raise InputError(
                f"{folder}: its {name} came from Python and not from a file; pass it as `{name}`"
            )
        # A run of format version 1 was read by the first readers, and took a file's test part for its val.
        source = {"like": Like("rows")} | source | {key: flags[key] for key in READING if key in flags}
        source |= {key: tuple(source[key]) for key in ("dim", "resize") if source.get(key)}
        source |= {"path": flags.get(name, source.get("path")), "like": Like.of(source["like"])}
        return load(**source if name == "data" else {"part": "test"} | source)

    initial = flags.get("init", folder / INITIAL if config["initial_sha256"] else None)
    net = flags.get("net") or build(config["network"])
    return Job(part("data"), net, settings, part("val"), part("test"), initial and load_model(initial))
