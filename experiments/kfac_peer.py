"""kfac-jax in its adaptive mode: it sets its own rate, momentum and damping."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import kfac_jax
import numpy as np
from kfac_jax._src import tag_graph_matcher

import simplenn_jax as snn

BATCH = 256


def _evaluate_equation(equation: Any, values: list[Any]) -> list[Any]:
    result = equation.primitive.bind(*values, **equation.primitive.get_bind_params(equation.params))
    return result if equation.primitive.multiple_results else [result]


# kfac-jax 0.0.8 expects the `get_bind_params` of JAX before 0.10.
tag_graph_matcher.eval_jaxpr_eqn = _evaluate_equation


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
    params, state, seconds, step = (
        jax.tree.map(
            lambda p: np.stack([p.reshape(-1, p.shape[-1]) if p.ndim == 4 else p] * devices), params
        ),
        None,
        0.0,
        0,
    )
    while True:
        order = rng.permutation(len(y))
        for rows in order[: len(y) // (size * devices) * size * devices].reshape(-1, devices, size):
            batch, keys = (x[rows], y[rows]), jax.random.split(jax.random.fold_in(key, step), devices)
            state = optimiser.init(params, keys, batch) if state is None else state
            began = time.perf_counter()
            params, state, _ = jax.block_until_ready(
                optimiser.step(params, state, keys, batch=batch, global_step_int=step)
            )
            seconds, step = seconds + (time.perf_counter() - began) * (step >= 10), step + 1
            if watch(
                seconds, jax.tree.map(lambda p, like: np.asarray(p)[0].reshape(like.shape), params, initial)
            ):
                return
