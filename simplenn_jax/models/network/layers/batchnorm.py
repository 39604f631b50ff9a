"""Normalisation over groups of instances."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.base.errors import check_real, check_switch
from simplenn_jax.base.trees import PyTree, Shape
from simplenn_jax.kernels.linear import (
    column_sums,
    computed_once,
    repeated_rows,
    scaled_and_shifted,
    transposed_once,
)
from simplenn_jax.models.network.layer import Pass, WeightedLayer
from simplenn_jax.models.protocol import Role


class Normalisation(NamedTuple):
    scale: Any  # None where the layer has no scale of its own.
    bias: Any
    mean: Any  # A running statistic, like `variance`.
    variance: Any


@dataclasses.dataclass(frozen=True)
class BatchNorm(WeightedLayer, kind="batchnorm"):
    """Zero mean and unit variance in each channel, then a bias and, if `scale`, a scale per channel.

    In training the statistics are those of each group of instances, and derivatives pass through them.
    With `running`, training too takes the running statistics, and they stay as they are.
    """

    epsilon: float = 1e-5
    scale: bool = True
    running: bool = False

    def __post_init__(self) -> None:
        check_real("epsilon", self.epsilon, "(0, inf)")
        check_switch("scale", self.scale)
        check_switch("running", self.running)

    @property
    def is_grouped(self) -> bool:
        return not self.running

    def flops(self, shape: Shape) -> int:
        return 7 * math.prod(shape)

    def init(self, key: Array, shape: Shape, dtype: Any) -> Normalisation:
        ones, zeros = jnp.ones(shape[-1], dtype), jnp.zeros(shape[-1], dtype)
        return Normalisation(ones if self.scale else None, zeros, zeros, ones)

    def apply(self, params: Normalisation, x: Array, run: Pass) -> Array:
        scale, bias, *running = params
        run.hold(running)
        if run.group and not self.running:
            rows = computed_once(x).reshape(len(x) // run.group, -1, x.shape[-1])
            n = rows.shape[1]
            mean = column_sums(rows) / n
            centred = rows - repeated_rows(mean, n)
            variance = column_sums(centred * centred) / n
            run.measure(
                running, [jnp.repeat(s[:, 0], run.group, 0) for s in (mean, variance * (n / max(n - 1, 1)))]
            )
            normal = centred * repeated_rows(lax.rsqrt(variance + self.epsilon), n)
        else:
            mean, variance = lax.stop_gradient(running)
            normal = (x - jnp.broadcast_to(mean, x.shape)) * jnp.broadcast_to(
                lax.rsqrt(variance + self.epsilon), x.shape
            )
        normal = normal.reshape(x.shape)
        y = run.visit(self, (scale, bias), normal)
        return transposed_once(y if self.scale else y + normal)

    def product(self, weights: PyTree, x: Array) -> Array:
        return scaled_and_shifted(weights[0], weights[1], x)

    def roles(self, weights: PyTree) -> Sequence[Role]:
        return ["vector" for _ in jax.tree.leaves(weights)]
