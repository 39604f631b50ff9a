"""A `Network` of convolutions, ReLU, max-pools and a dense layer, rewritten in each library."""

from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

import simplenn_jax as snn

Pairs = list[tuple[jax.Array, jax.Array]]


def _pool(x: jax.Array) -> jax.Array:
    return nn.max_pool(nn.relu(x), (2, 2), (2, 2))


class Linen(nn.Module):
    shapes: tuple[tuple[int, ...], ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for shape in self.shapes[:-1]:
            x = _pool(nn.Conv(shape[-1], shape[:2])(x))
        return nn.Dense(self.shapes[-1][-1])(x.reshape(len(x), -1))


class Nnx(nnx.Module):
    def __init__(self, pairs: Pairs) -> None:
        rngs = nnx.Rngs(0)
        convolutions = [nnx.Conv(*kernel.shape[2:], kernel.shape[:2], rngs=rngs) for kernel, _ in pairs[:-1]]
        self.layers = nnx.List([*convolutions, nnx.Linear(*pairs[-1][0].shape, rngs=rngs)])
        for layer, (kernel, bias) in zip(self.layers, pairs, strict=True):
            layer.kernel, layer.bias = nnx.Param(kernel), nnx.Param(bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers[:-1]:
            x = _pool(layer(x))
        return self.layers[-1](x.reshape(len(x), -1))


class Equinox(eqx.Module):
    layers: list[Any]

    def __init__(self, pairs: Pairs) -> None:
        key = jax.random.key(0)
        layers = [eqx.nn.Conv2d(*k.shape[2:], len(k), padding=len(k) // 2, key=key) for k, _ in pairs[:-1]]
        layers.append(eqx.nn.Linear(*pairs[-1][0].shape, key=key))
        weights = [(k.transpose(3, 2, 0, 1), b[:, None, None]) if k.ndim == 4 else (k.T, b) for k, b in pairs]
        self.layers = [
            eqx.tree_at(lambda layer: (layer.weight, layer.bias), *both)
            for both in zip(layers, weights, strict=True)
        ]

    def __call__(self, image: jax.Array) -> jax.Array:
        x = image.transpose(2, 0, 1)
        for layer in self.layers[:-1]:
            x = eqx.nn.MaxPool2d(2, 2)(jax.nn.relu(layer(x)))
        return self.layers[-1](jnp.ravel(x.transpose(1, 2, 0)))


def twin(library: str, params: Any) -> tuple[Any, Any]:
    """What `snn.wrap` gives for the twin of the network that has these weights."""
    pairs = [pair for pair in params if pair]
    if library != "linen":
        return snn.wrap({"nnx": Nnx, "equinox": Equinox}[library](pairs))
    names = [*(f"Conv_{number}" for number in range(len(pairs) - 1)), "Dense_0"]
    weights = {
        name: {"kernel": kernel, "bias": bias} for name, (kernel, bias) in zip(names, pairs, strict=True)
    }
    return snn.wrap(Linen(tuple(kernel.shape for kernel, _ in pairs)), {"params": weights})


LIBRARIES = ("linen", "nnx", "equinox")
