"""Networks as plain data: the form of a TOML file, and of the network inside a saved model."""

import dataclasses
import numbers
from typing import Any

from simplenn_jax.base.errors import InputError, check_choice
from simplenn_jax.models.network.layer import LAYER_TYPES, Layer, Shape
from simplenn_jax.models.network.network import Network


def _plain(value: Any) -> Any:
    if isinstance(value, Layer):
        fields = {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"type": value.kind, **fields}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else value


def describe(net: Network) -> dict[str, Any]:
    return {"input": list(net.input_shape), "layers": _plain(net.layers)}


def _layer(entry: dict[str, Any], classes: int | None) -> Layer:
    options = dict(entry)
    kind = str(options.pop("type")).lower().replace("_", "").replace("-", "")
    known = {name.replace("_", ""): cls for name, cls in LAYER_TYPES.items()}
    check_choice("layer type", kind, known)
    fields = dataclasses.fields(known[kind])
    for name, value in options.items():
        if not fields:
            raise InputError(f"it takes no options, but has {name!r}")
        check_choice("option", name, [field.name for field in fields])
        if name == "layers" or (name == "shortcut" and value != []):
            options[name] = _layers(value, classes)
        elif value == "classes" and classes is not None:
            options[name] = classes
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in options:
            raise InputError(f"it needs {field.name!r}")
    return known[kind](**options)


def _layers(entries: Any, classes: int | None) -> tuple[Layer, ...]:
    if not isinstance(entries, list) or not entries:
        raise InputError('"layers" must be a list of tables such as { type = "relu" }')
    layers = []
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) or "type" not in entry:
            raise InputError(f'layer {number} has no type; write it as {{ type = "relu" }}')
        try:
            layers.append(_layer(entry, classes))
        except InputError as error:
            raise InputError(f"layer {number} ({entry['type']}): {error}") from None
    return tuple(layers)


def build(description: dict[str, Any], shape: Shape | None = None, classes: int | None = None) -> Network:
    """The network that `describe` gave. `shape` stands for a missing input, `classes` for "classes"."""
    for name in description:
        check_choice("key", name, ("input", "layers"))
    layers = _layers(description.get("layers"), classes)
    shape = description.get("input", shape)
    if shape is None:
        raise InputError("the image size is unknown; add input = [rows, columns, channels], or give --dim")
    return Network(shape, layers)
