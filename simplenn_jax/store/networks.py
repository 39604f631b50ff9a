"""Networks from files: simpleNN's .config, and TOML."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from simplenn_jax.base.errors import InputError, check_choice, naming
from simplenn_jax.models.network.description import build
from simplenn_jax.models.network.layer import Layer, Shape
from simplenn_jax.models.network.layers.activations import Relu
from simplenn_jax.models.network.layers.conv import Conv
from simplenn_jax.models.network.layers.dense import Dense
from simplenn_jax.models.network.layers.pooling import MaxPool
from simplenn_jax.models.network.network import Network
from simplenn_jax.models.network.presets import PRESETS, preset

MAX_FILE_BYTES = 2**20
PER_CONV = ("wd_pad_added", "wd_filter", "strides", "wd_subimage_pool")
CONFIG_KEYS = ("L", "LC", "LF", "wd_input", "ht_input", "ch_input", *PER_CONV, "full_neurons")

_ASSIGNMENT = re.compile(
    r"[ \t]*(\w+)[ \t]*=[ \t]*(?:\[([^\[\]]*)\]'?|([^\s;,]+))[ \t]*(?:[;,]|$)", re.MULTILINE
)


def _text(path: str | os.PathLike[str], errors: str) -> str:
    if Path(path).stat().st_size > MAX_FILE_BYTES:
        raise InputError("it is above the limit of 1 MB for a network file")
    return Path(path).read_text("utf-8-sig", errors)


def parse_config(text: str) -> dict[str, list[int]]:
    """The assignments of a .config file. Nothing is evaluated."""
    code = re.sub(r"[%#].*", "", text)
    values: dict[str, list[int]] = {}
    place, gap = 0, re.compile(r"[\s;]*")
    while (place := gap.match(code, place).end()) < len(code):  # pyright: ignore[reportOptionalMemberAccess]
        match = _ASSIGNMENT.match(code, place)
        words = re.findall(r"[^\s,;]+", (match[2] or match[3] or "").replace("...", " ")) if match else []
        try:
            if not match or not all(re.fullmatch(r"\+?[0-9]{1,9}(\.0*)?", word) for word in words):
                raise InputError(
                    f"only `name = [whole numbers];` is read, not {code[place:].splitlines()[0][:60]!r}"
                )
            check_choice("key", match[1], CONFIG_KEYS)
            if match[1] in values:
                raise InputError(f"{match[1]} is set a second time")
        except InputError as error:
            line = code.count("\n", 0, place) + 1
            raise InputError(f"line {line}: {error}") from None
        values[match[1]], place = [int(float(word)) for word in words], match.end()
    return values


def from_config(values: Mapping[str, list[int]]) -> Network:
    def get(key: str, length: int, rule: str = "") -> list[int]:
        if key not in values and length:
            raise InputError(f"{key} is missing")
        if len(values.get(key, [])) != length:
            raise InputError(f"{key} has {len(values[key])} entries, but needs {rule}{length}")
        return values.get(key, [])

    total, convs, denses, columns, rows = (get(key, 1)[0] for key in CONFIG_KEYS[:5])
    if total != convs + denses or denses == 0:
        raise InputError(f"L = {total} must be LC + LF = {convs} + {denses}, with LF at least 1")
    channels = get("ch_input", convs + 1, "LC + 1 = ")
    blocks = zip(channels[1:], *(get(key, convs, "LC = ") for key in PER_CONV), strict=True)
    layers: list[Layer] = []
    shape: Shape = (rows, columns, channels[0])
    for number, (width, padding, size, stride, pool) in enumerate(blocks, 1):
        with naming(f"layer {number}"):
            for layer in [
                Conv(width, size, stride, padding),
                Relu(),
                *([MaxPool(pool)] if pool != 1 else []),
            ]:
                shape = layer.output_shape(shape)
                layers.append(layer)
    for number, units in enumerate(get("full_neurons", denses, "LF = "), convs + 1):
        with naming(f"layer {number}"):
            layers += [Dense(units), Relu()]
    return Network((rows, columns, channels[0]), tuple(layers[:-1]))


def read_config(path: str | os.PathLike[str]) -> Network:
    """The network of one of simpleNN's .config files."""
    with naming(path):
        # Only comments can hold more than ASCII, so their encoding does not matter.
        return from_config(parse_config(_text(path, "replace")))


def read_toml(path: str | os.PathLike[str]) -> dict:
    try:
        return tomllib.loads(_text(path, "strict"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"it is not valid TOML: {error}") from None


def _is_toml(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == ".toml"


def is_network_file(net: object) -> bool:
    """And neither a preset's name nor a `Network`."""
    if not isinstance(net, str | os.PathLike) or net in PRESETS:
        return False
    return bool(Path(net).suffix or Path(net).is_file())


def network_of(net: Any, shape: Shape | None, outputs: int) -> Network:
    """From a `Network`, a file or a preset's name, which is by default CNN_4layers."""
    if isinstance(net, Network):
        return net
    if is_network_file(net):
        return read_network(net, shape, outputs)
    if shape is None:
        raise InputError("the image size is unknown; give --dim H W C")
    return preset(net or "CNN_4layers", shape, outputs)


def declared_input(path: str | os.PathLike[str]) -> Shape | None:
    """The image size that a network file states, if it does."""
    if not _is_toml(path):
        return read_config(path).input_shape
    with naming(path):
        return read_toml(path).get("input")


def read_network(
    path: str | os.PathLike[str], input_shape: Shape | None = None, classes: int | None = None
) -> Network:
    """A .toml or .config file. In TOML, the arguments stand for a missing input and for "classes"."""
    if not _is_toml(path):
        return read_config(path)
    with naming(path):
        return build(read_toml(path), input_shape, classes)
