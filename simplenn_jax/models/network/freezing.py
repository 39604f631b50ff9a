"""Holding a network's first layers, and parting from it those that need to run only once."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from jax import Array

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.trees import PyTree, Shape, dtype_of
from simplenn_jax.models.network.layer import Held, Layer, Pass
from simplenn_jax.models.network.layers.batchnorm import BatchNorm
from simplenn_jax.models.network.layers.dense import Dense
from simplenn_jax.models.network.layers.normalisation import GroupNorm, LayerNorm
from simplenn_jax.models.network.layers.residual import Residual
from simplenn_jax.models.network.layers.transformer import Tokens
from simplenn_jax.models.network.network import Network


@dataclasses.dataclass(frozen=True)
class _Flat(Layer):
    kind = "flat"

    def output_shape(self, shape: Shape) -> Shape:
        return (math.prod(shape),)

    def apply(self, params: PyTree, x: Array, run: Pass) -> Array:
        return x.reshape(len(x), -1)


def _has_weights(layer: Layer) -> bool:
    return type(layer).init is not Layer.init


def weighted_layers(layers: Sequence[Layer]) -> int:
    """A normalisation, or the positions of tokens, belong to the layer before, and are not counted."""
    return sum(
        weighted_layers((*layer.layers, *layer.shortcut))
        if isinstance(layer, Residual)
        else _has_weights(layer) and not isinstance(layer, BatchNorm | GroupNorm | LayerNorm | Tokens)
        for layer in layers
    )


def _held(layers: Sequence[Layer], count: int) -> tuple[Layer, ...]:
    result = []
    for layer in layers:
        own = weighted_layers([layer])
        if isinstance(layer, Residual) and count > 0 and (count < own or layer.is_random):
            inner = weighted_layers(layer.layers)
            shortcut = _held(layer.shortcut, count - inner) if count > inner else layer.shortcut
            layer = dataclasses.replace(layer, layers=_held(layer.layers, count), shortcut=shortcut)
        elif _has_weights(layer) and own <= count:
            layer = Held(layer)
        result.append(layer)
        count -= own
    return tuple(result)


def frozen(net: Network, freeze: int | str) -> Network:
    """With its first `freeze` weighted layers held; "all" holds all but the last. `params` stay alike."""
    most = weighted_layers(net.layers) - 1
    count = most if isinstance(freeze, str) else freeze
    if count > most:
        raise InputError(
            f"--freeze {count} leaves nothing to train: the network has {most} weighted layers and its head"
        )
    return dataclasses.replace(net, layers=_held(net.layers, count)) if count else net


def fixed_depth(net: Network) -> int:
    """How many of a frozen network's first layers always give the same outputs; 0 if none of them is held."""
    changing = (
        place
        for place, layer in enumerate(net.layers)
        if layer.is_random or (_has_weights(layer) and not isinstance(layer, Held))
    )
    depth = next(changing, 0)
    return depth if any(isinstance(layer, Held) for layer in net.layers[:depth]) else 0


def front(net: Network, params: PyTree, depth: int) -> tuple[Network, PyTree]:
    """The first `depth` layers as a network with flat outputs, and its weights."""
    # Weights set the dtype of a computation, and these layers may have none.
    dtype_marker = np.zeros((), dtype_of(params))
    return Network(net.input_shape, (*net.layers[:depth], _Flat())), (*params[:depth], dtype_marker)


def back(net: Network, depth: int) -> Network:
    """The layers after `depth`. Flat features enter it as an image of one pixel."""
    shape = net.shapes[depth]
    return Network(shape if len(shape) == 3 else (1, 1, *shape), net.layers[depth:]) if depth else net


def head_place(net: Network) -> int:
    place = max(place for place, layer in enumerate(net.layers) if _has_weights(layer))
    if type(net.layers[place]) is not Dense:
        raise InputError(
            f"a new head replaces a last dense layer, but this network ends in {net.layers[place].kind}"
        )
    return place


def with_head(net: Network, classes: int) -> Network:
    place = head_place(net)
    return Network(net.input_shape, (*net.layers[:place], Dense(classes), *net.layers[place + 1 :]))
