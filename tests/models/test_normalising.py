"""A wrapped module's batch normalisation gets the compiled kernel, and what only resembles one does not."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import simplenn_jax as snn
from simplenn_jax.kernels.linear import equations
from tests.cases import KEY, error
from tests.kernels.sets import needs_kernels
from tests.models import modules

pytestmark = [needs_kernels, pytest.mark.usefixtures("as_users_have_it", "float32")]
X = np.random.default_rng(0).normal(1, 1, (8, 6, 6, 1)).astype(np.float32)
AXES = 0, 1, 2


def compiled_normalisations(model, params, training):
    """Checks the outputs and a gradient against the module's own, on two groups of four."""
    ours, keys = model.for_inputs(params, X, 4), jax.random.split(KEY, 8) if training else None

    def discovered(params):
        return ours.scores(ours.prepare(params), X, keys)

    def plain(params):
        return jnp.concatenate([model.forward(training)(params, part, KEY)[0] for part in np.split(X, 2)])

    def with_gradient(function):
        z, pull = jax.vjp(function, params)
        return z, pull(jnp.cos(z))[0]["params"]

    got, wanted = jax.jit(lambda: (with_gradient(discovered), with_gradient(plain)))()
    assert max(map(error, got, wanted)) < 1e-4
    found = equations(jax.make_jaxpr(discovered)(params).jaxpr)
    return [each.params["activation"] for each in found if "normalised" in each.primitive.name]


@pytest.mark.parametrize("library", ["linen", "nnx", "equinox batch", "equinox ema"])
def test_each_librarys_layer_is_one_kernel_with_its_relu(library):
    model, params, _ = modules.wrapped(library, rate=0.0)
    params = jax.tree.map(
        lambda leaf: leaf + 0.1 * np.arange(leaf.size).reshape(leaf.shape) / leaf.size, params
    )
    for training in (True, False):
        assert compiled_normalisations(model, params, training) == [1]


def by_hand(x, mean=lambda x: x.mean(AXES), variance=lambda x: ((x - x.mean(AXES)) ** 2).mean(AXES)):
    return (x - mean(x)) * lax.rsqrt(variance(x) + 1e-3)


@pytest.mark.parametrize(
    ("normalise", "count"),
    [
        (by_hand, 1),
        (lambda x: by_hand(x, mean=lambda x: x.mean((1, 2)).mean(0)), 1),
        (lambda x: by_hand(x, mean=lambda x: lax.stop_gradient(x.mean(AXES))), 0),
        (lambda x: by_hand(x, mean=lambda x: x.mean((0, 1, 3))), 0),
        (lambda x: by_hand(x, mean=lambda x: x[:2].mean(AXES)), 0),
        (lambda x: by_hand(x, variance=lambda x: (x**2).mean(AXES)), 0),
        (lambda x: by_hand(x, variance=lambda x: ((x - x.mean(AXES)) ** 2).sum(AXES) / 143), 0),
        (lambda x: by_hand(x, variance=lambda x: ((x - x.mean(AXES)) ** 4).mean(AXES)), 0),
    ],
)
def test_only_the_true_statistics_are_matched(normalise, count):
    class Module(nn.Module):
        @nn.compact
        def __call__(self, x, train=True):
            x = nn.Conv(6, (3, 3))(x)
            return nn.Dense(2)(jnp.sin(normalise(x) if train else x).mean((1, 2)))

    model, params = snn.wrap(Module(), Module().init(KEY, X), "train")
    assert len(compiled_normalisations(model, params, True)) == count


def test_statistics_that_are_weights_keep_their_gradient():
    class Module(nn.Module):
        @nn.compact
        def __call__(self, x):
            mean, variance = (self.param(name, nn.initializers.ones, 3) for name in ("mean", "variance"))
            return by_hand(nn.Conv(3, (3, 3))(x), lambda _: mean, lambda _: variance).mean((1, 2))

    assert compiled_normalisations(*snn.wrap(Module(), Module().init(KEY, X)), False) == []
