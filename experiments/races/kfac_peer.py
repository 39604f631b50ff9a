"""kfac-jax, in its adaptive mode for `race` and with a schedule for `rivals`."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import kfac_jax
import numpy as np
import optax
from kfac_jax._src import patches_second_moment, tag_graph_matcher

import simplenn_jax as snn
from experiments import common
from simplenn_jax.base.compiling import call
from simplenn_jax.base.trees import by_path, replaced
from simplenn_jax.kernels.convolution import convolve, prepared_kernel
from simplenn_jax.models.sites import anatomy
from simplenn_jax.objective.statistics import with_statistics

BATCH = 256


def _evaluate_equation(equation: Any, values: list[Any]) -> list[Any]:
    result = equation.primitive.bind(*values, **equation.primitive.get_bind_params(equation.params))
    return result if equation.primitive.multiple_results else [result]


# kfac-jax 0.0.8 expects the `get_bind_params` of JAX before 0.10.
tag_graph_matcher.eval_jaxpr_eqn = _evaluate_equation


def _patch_moments(
    x: jax.Array, kernel_spatial_shape: Any, strides: Any, padding: Any, **_: Any
) -> tuple[Any, Any]:
    phi = snn.padding_and_phiZ(x, kernel_spatial_shape[0], strides[0], padding[0][0])
    rows, shape = phi.reshape(-1, phi.shape[-1]), (*kernel_spatial_shape, x.shape[-1])
    return (rows.T @ rows).reshape(*shape, *shape), rows.sum(0).reshape(shape)


# Its own form of these sums is made of convolutions, which take seconds on CPU.
patches_second_moment.patches_moments = _patch_moments


def _forward(net: snn.Network, params: Any, x: jax.Array) -> jax.Array:
    """Patch matrices, since inside its step XLA's convolution is far slower on CPU; pooling before ReLU."""
    for layer, weights, following in zip(net.layers, params, [*net.layers[1:], None], strict=True):
        if isinstance(layer, snn.Conv):
            phi = snn.padding_and_phiZ.__wrapped__(x, layer.size, layer.stride, layer.padding)
            x = jnp.dot(phi, weights[0]) + weights[1]
        elif isinstance(layer, snn.Dense):
            x = x.reshape(len(x), -1) @ weights[0] + weights[1]
        elif isinstance(layer, snn.MaxPool):
            n, rows, columns = len(x), x.shape[1] // 2, x.shape[2] // 2
            x = jax.nn.relu(x[:, : 2 * rows, : 2 * columns].reshape(n, rows, 2, columns, 2, -1).max((2, 4)))
        elif not isinstance(following, snn.MaxPool):
            x = jax.nn.relu(x)
    return x


def _batches(rng: np.random.Generator, total: int, devices: int, size: int) -> Iterator[np.ndarray]:
    """The places of `size` instances for each device, epoch after epoch."""
    while True:
        yield from rng.permutation(total)[: total - total % (size * devices)].reshape(-1, devices, size)


def run(
    net: snn.Network,
    params: Any,
    x: np.ndarray,
    y: np.ndarray,
    C: float,
    seed: int,
    watch: Callable[[float, Any], bool],
) -> None:
    """Train until `watch(seconds, params)` returns True. Ten steps, which compile, are off the clock."""
    decay, devices, initial = 1 / (C * len(y)), jax.local_device_count(), params

    def loss(params: Any, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        z, target = _forward(net, params, batch[0]), jax.nn.one_hot(batch[1], net.outputs)
        kfac_jax.register_squared_error_loss(z, target)
        return ((z - target) ** 2).sum(1).mean() + decay / 2 * sum(
            jnp.sum(p**2) for p in jax.tree.leaves(params)
        )

    optimiser = kfac_jax.Optimizer(
        jax.value_and_grad(loss),
        l2_reg=decay,
        use_adaptive_learning_rate=True,
        use_adaptive_momentum=True,
        use_adaptive_damping=True,
        initial_damping=1.0,
        num_burnin_steps=0,
        curvature_update_period=5,  # As often as it inverts; by default every step, which is slower.
        multi_device=True,
    )
    rng, key, size = np.random.default_rng(seed), jax.random.key(seed), min(BATCH, len(y)) // devices
    params = jax.tree.map(
        lambda p: np.stack([p.reshape(-1, p.shape[-1]) if p.ndim == 4 else p] * devices), params
    )
    state, seconds = None, 0.0
    for step, rows in enumerate(_batches(rng, len(y), devices, size)):
        batch, keys = (x[rows], y[rows]), jax.random.split(jax.random.fold_in(key, step), devices)
        state = optimiser.init(params, keys, batch) if state is None else state
        began = time.perf_counter()
        params, state, _ = jax.block_until_ready(
            optimiser.step(params, state, keys, batch=batch, global_step_int=step)
        )
        seconds += (time.perf_counter() - began) * (step >= 10)
        if watch(
            seconds, jax.tree.map(lambda p, like: np.asarray(p)[0].reshape(like.shape), params, initial)
        ):
            return


def _registered(name: str, operation: Any, weights: Any, x: jax.Array) -> jax.Array:
    """A site's output from our kernels, tagged for kfac-jax, which needs it before any pooling."""
    if isinstance(operation, snn.Conv):
        g = operation.geometry
        y = convolve(
            prepared_kernel(weights[0], g._replace(pool=1), x.shape[1:]), None, x, None, g._replace(pool=1)
        )[0]
        numbers = jax.lax.conv_dimension_numbers(x.shape, weights[0].shape, ("NHWC", "HWIO", "NHWC"))
        geometry = {"window_strides": (g.stride,) * 2, "padding": ((g.padding,) * 2,) * 2}
        y = kfac_jax.register_conv2d(y, x, weights[0], dimension_numbers=numbers, **geometry)
        return snn.maxpooling(y, g.pool) if g.pool > 1 else y
    y = operation.product(weights, x)
    if isinstance(operation, snn.Dense):
        return kfac_jax.register_dense(y, x, *weights)
    return kfac_jax.register_scale_and_shift(y, x, *weights)


def scheduled(
    data: snn.Dataset,
    test: snn.Dataset,
    net: str,
    shared: dict[str, Any],
    rate: float,
    ends: list[int],
    seed: int,
) -> Iterator[dict[str, Any] | None]:
    """As its documentation advises for convolutional networks: a fixed damping and a schedule of rates.

    It pauses after each step in `ends`, and last gives the result. Eleven steps, which compile, are timed as
    the mean of the others.
    """
    loop, _, classifier, *_ = common.problem_for(data, net, "adam", **shared, seed=seed)
    model, first, devices = classifier.net, loop.params, jax.local_device_count()
    held = anatomy(model, first, loop.data.instance).held
    fixed, decay = model.prepare(first), 1 / (shared["C"] * len(data))
    scaling, y = classifier.preprocessing, np.unique(data.labels, return_inverse=True)[1]

    def loss(weights: Any, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        x = batch[0] / np.float32(scaling.scale) - scaling.mean.astype(np.float32)
        z = model.scores(
            replaced(fixed, weights), x, jax.random.split(jax.random.key(0), len(x)), _registered
        )
        kfac_jax.register_softmax_cross_entropy_loss(z, batch[1])
        targets = optax.smooth_labels(jax.nn.one_hot(batch[1], model.outputs), shared["smoothing"])
        return optax.softmax_cross_entropy(z, targets).mean() + decay / 2 * optax.tree.norm(
            weights, squared=True
        )

    optimiser = kfac_jax.Optimizer(
        jax.value_and_grad(loss),
        l2_reg=decay,
        norm_constraint=1e-2,
        num_burnin_steps=0,
        curvature_ema=0.95,
        curvature_update_period=10,
        inverse_update_period=10,
        use_automatic_registration=False,
        multi_device=True,
    )
    weights = {path: np.stack([leaf] * devices) for path, leaf in by_path(first).items() if path not in held}
    rng, state, used, done = np.random.default_rng(seed), None, 0.0, 0
    batches = _batches(rng, len(y), devices, 128 // devices)
    for end in ends:
        for step, rows in zip(range(done, end), batches, strict=False):
            keys, began = jax.random.split(jax.random.key(step), devices), time.perf_counter()
            x = np.where(
                rng.random((*rows.shape, 1, 1, 1)) < 0.5, data.images[rows], data.images[rows, :, ::-1]
            )
            state = optimiser.init(weights, keys, (x, y[rows])) if state is None else state
            now = {"learning_rate": rate * (1 - step / ends[-1]), "momentum": 0.9, "damping": 1e-3}
            now = {name: np.full(devices, value, np.float32) for name, value in now.items()}
            weights, state, _ = jax.block_until_ready(
                optimiser.step(weights, state, keys, batch=(x, y[rows]), global_step_int=step, **now)
            )
            used += (time.perf_counter() - began) * (step > 10)
        done = end
        yield None
    params = replaced(first, {path: np.asarray(leaf)[0] for path, leaf in weights.items()})
    params = call(with_statistics, loop.objective, params, loop.data, jax.random.key(0))
    accuracy = dataclasses.replace(classifier, params=jax.device_get(params)).accuracy(test)
    yield {"accuracy": accuracy, "seconds": used * done / max(done - 11, 1), "steps": done}
