"""Normalisation over groups of instances."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.base.errors import check_real, check_switch
from simplenn_jax.base.trees import PyTree, Shape
from simplenn_jax.kernels import normalisation
from simplenn_jax.kernels.linear import scaled_and_shifted, transposed_once
from simplenn_jax.kernels.normalisation import Statistics
from simplenn_jax.models.network.layer import Identity, Layer, Pass, WeightedLayer
from simplenn_jax.models.network.layers.activations import Gelu, Relu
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

    _activation: ClassVar[Layer | None] = None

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

    def fused(self, following: Sequence[Layer]) -> tuple[Layer, ...]:
        if type(self) is BatchNorm and following and type(following[0]) in _ACTIVATED:
            return _ACTIVATED[type(following[0])](**vars(self)), Identity()
        return (self,)

    def apply(self, params: Normalisation, x: Array, run: Pass) -> Array:
        scale, bias, *running = params
        run.hold(running)
        group = None if self.running else run.group
        rows = x.reshape(len(x) // group if group else 1, -1, x.shape[-1])
        fixed = None if group else Statistics(*(statistic[None] for statistic in running))
        # One kernel does it all, unless somebody is to see the linear part.
        if normalisation.has_fused_form(x) and type(self) in _OURS and not run.watches(self, (scale, bias)):
            kind = self._activation and self._activation.kind
            y, statistics = normalisation.fused(rows, scale, bias, self.epsilon, kind, fixed)
            y = y.reshape(x.shape)
        else:
            normal, statistics = normalisation.normalised(rows, self.epsilon, fixed)
            y = self._scaled_and_activated(params, normal.reshape(x.shape), run)
        if group:
            unbiased = statistics.variances * (rows.shape[1] / max(rows.shape[1] - 1, 1))
            run.measure(running, [jnp.repeat(each, group, 0) for each in (statistics.means, unbiased)])
        return y

    def _scaled_and_activated(self, params: Normalisation, normal: Array, run: Pass) -> Array:
        y = run.visit(self, params[:2], normal)
        y = transposed_once(y if self.scale else y + normal)
        return self._activation.apply((), y, run) if self._activation else y

    def product(self, weights: PyTree, x: Array) -> Array:
        return scaled_and_shifted(weights[0], weights[1], x)

    def roles(self, weights: PyTree) -> Sequence[Role]:
        return ["vector" for _ in jax.tree.leaves(weights)]


@dataclasses.dataclass(frozen=True)
class _BatchNormAndRelu(BatchNorm):
    _activation = Relu()


@dataclasses.dataclass(frozen=True)
class _BatchNormAndGelu(BatchNorm):
    _activation = Gelu()


# With the activation that follows it.
_ACTIVATED: dict[type[Layer], type[BatchNorm]] = {Relu: _BatchNormAndRelu, Gelu: _BatchNormAndGelu}
_OURS = (BatchNorm, *_ACTIVATED.values())
