"""SGD and Adam."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from simplenn_jax.config.solvers import RateOptions, SGDOptions
from simplenn_jax.curvature.footprint import Footprint
from simplenn_jax.solvers.any_optax import OptaxSolver
from simplenn_jax.solvers.solver import Demand


def _rate(options: RateOptions, steps: Array, per_epoch: int) -> Any:
    done = jnp.minimum(steps / (per_epoch * options.cosine_epochs), 1)
    return options.lr / (1 + options.decay * steps) * jnp.cos(jnp.pi / 2 * done) ** 2


@dataclasses.dataclass(frozen=True)
class SGD(SGDOptions, OptaxSolver):
    """v = momentum v - rate g, then params += v.

    After t steps the rate is lr / (1 + decay t), times a half cosine that reaches 0 after
    `cosine_epochs`. An epoch walks a permutation in mini-batches of `batch_size`.
    """

    name = "sgd"
    default_limit = 500

    def transformation_at(self, steps: Array, per_epoch: int) -> Any:
        return optax.chain(optax.scale(-_rate(self, steps, per_epoch)), optax.trace(self.momentum))

    def demand(self, model: Footprint, total: int) -> Demand:
        return Demand(copies=2)


@dataclasses.dataclass(frozen=True)
class Adam(RateOptions, OptaxSolver):
    """Adam with beta = 0.9, 0.999 and epsilon = 1e-8. The rate and the mini-batches are as for `SGD`."""

    name = "adam"
    default_limit = 500

    def transformation_at(self, steps: Array, per_epoch: int) -> Any:
        return optax.adam(_rate(self, steps, per_epoch))
