"""One small model with batch normalisation and dropout, in each library."""

import equinox as eqx
import flax.linen as nn
import jax
from flax import nnx

import simplenn_jax as snn

KEY = jax.random.key(0)


class Linen(nn.Module):
    rate: float = 0.1

    @nn.compact
    def __call__(self, x, train=True):
        x = nn.relu(nn.BatchNorm(not train)(nn.Conv(3, (3, 3), use_bias=False, param_dtype=float)(x)))
        return nn.Dense(3, param_dtype=float)(nn.Dropout(self.rate)(x, not train).reshape(len(x), -1))


class Nnx(nnx.Module):
    def __init__(self, rate):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(1, 3, (3, 3), use_bias=False, param_dtype=float, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(3, param_dtype=float, rngs=rngs), nnx.Dropout(rate, rngs=rngs)
        self.dense = nnx.Linear(108, 3, param_dtype=float, rngs=rngs)

    def __call__(self, x):
        return self.dense(self.dropout(nnx.relu(self.norm(self.conv(x)))).reshape(len(x), -1))


def equinox_module(rate, mode):
    return eqx.nn.Sequential(
        [
            eqx.nn.Lambda(lambda image: image.transpose(2, 0, 1)),
            eqx.nn.Conv2d(1, 3, 3, padding=1, use_bias=False, key=KEY),
            eqx.nn.BatchNorm(3, "batch", mode=mode),
            eqx.nn.Lambda(jax.nn.relu),
            eqx.nn.Dropout(rate),
            eqx.nn.Lambda(lambda x: x.transpose(1, 2, 0).ravel()),
            eqx.nn.Linear(108, 3, key=KEY),
        ]
    )


def wrapped(library, rate=0.1):
    """The model, its params, and how the library alone predicts from what `unwrap` gives."""
    if library == "linen":
        module = Linen(rate)
        variables = jax.tree.map(
            lambda leaf: leaf.astype(float), module.init(KEY, jax.numpy.ones((1, 6, 6, 1)), False)
        )
        return *snn.wrap(module, variables, "train"), lambda variables, x: module.apply(variables, x, False)
    if library == "nnx":
        return *snn.wrap(Nnx(rate)), lambda module, x: module(x)
    pair = eqx.nn.make_with_state(equinox_module)(rate, library.removeprefix("equinox "))
    return *snn.wrap(*pair), lambda pair, x: jax.vmap(pair[0], (0, None))(x, pair[1])[0]
