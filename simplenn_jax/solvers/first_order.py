"""SGD and Adam, through optax."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from simplenn_jax.base.errors import check_int, check_real
from simplenn_jax.base.trees import PyTree, dot, dtype_of
from simplenn_jax.config.options import option
from simplenn_jax.curvature.footprint import Footprint
from simplenn_jax.objective.examples import Examples, take
from simplenn_jax.objective.objective import Objective
from simplenn_jax.objective.values import penalty, value_and_gradient
from simplenn_jax.solvers.sampling import shuffled, stream
from simplenn_jax.solvers.solver import Demand, Progress, Solver


class FirstOrderState(NamedTuple):
    params: PyTree  # The weights.
    optimiser: Any  # optax's state.
    order: Array  # This epoch's permutation of the instances.
    epoch_loss: Array  # The mean loss of this epoch's mini-batches so far.
    progress: Progress  # A step is a mini-batch.


class FirstOrderInfo(NamedTuple):
    """The mean over this epoch so far of the mini-batches' loss, without the regulariser."""

    batch_loss: Array


def epoch_loss(objective: Objective, state: Any, batch: Examples, f: Array, earlier: Array) -> Array:
    """The running mean of the loss, after `earlier` instances of this epoch and a batch with this f."""
    share = batch.count.astype(f.dtype) / (earlier + batch.count).astype(f.dtype)
    return state.epoch_loss + share * (f - penalty(objective, batch, state.params) - state.epoch_loss)


@dataclasses.dataclass(frozen=True)
class _FirstOrder(Solver):
    default_limit = 500
    advice = "try a lower learning rate (--lr)"

    lr: float
    decay: float = option(
        0.0, "sgd, adam: the rate after t steps is lr / (1 + decay t). Default 0.", kw_only=True
    )
    batch_size: int = option(128, "sgd, adam: the mini-batch. Default 128.", flag="bsize", kw_only=True)
    cosine_epochs: float = option(
        math.inf, "sgd, adam: lower the rate to 0 along a cosine over this many epochs.", kw_only=True
    )

    def __post_init__(self) -> None:
        check_real("lr", self.lr, "(0, inf)")
        check_real("decay", self.decay, "[0, inf)")
        check_int("the mini-batch size", self.batch_size)
        check_real("cosine_epochs", self.cosine_epochs, "(0, inf]")

    def _optimiser(self, lr: Any) -> optax.GradientTransformation:
        raise NotImplementedError

    def init(self, objective: Objective, params: PyTree, data: Examples, key: Array) -> FirstOrderState:
        order, loss = jnp.zeros(data.total, jnp.int32), jnp.zeros((), dtype_of(params))
        return FirstOrderState(params, self._optimiser(self.lr).init(params), order, loss, Progress.start())

    def step(
        self, objective: Objective, state: FirstOrderState, data: Examples, key: Array
    ) -> tuple[FirstOrderState, FirstOrderInfo]:
        t, size = state.progress.steps, self.sample_size(data.total)
        batches = -(-data.total // size)
        epoch, part = jnp.divmod(t, batches)
        order = lax.cond(part == 0, lambda: shuffled(key, epoch, data.total), lambda: state.order)
        ids = order.at[part * size + lax.iota(jnp.int32, size)].get(mode="fill", fill_value=-1)
        batch = dataclasses.replace(take(data, ids), epoch=epoch)
        new, f = self.on_batch(objective, state, batch, key, batches)
        loss = epoch_loss(objective, state, batch, f, part * size)
        return new._replace(order=order, epoch_loss=loss), FirstOrderInfo(loss)

    def on_batch(
        self, objective: Objective, state: FirstOrderState, batch: Examples, key: Array, per_epoch: int
    ) -> tuple[FirstOrderState, Array]:
        t = state.progress.steps
        f, gradient = value_and_gradient(objective, state.params, batch, stream(key, "noise", t))

        with jax.named_scope("update"):
            time = t.astype(f.dtype)
            cosine = jnp.cos(jnp.pi / 2 * jnp.minimum(time / (per_epoch * self.cosine_epochs), 1)) ** 2
            optimiser = self._optimiser(self.lr / (1 + self.decay * time) * cosine)
            with jax.numpy_dtype_promotion("standard"):  # optax raises a float to an integer power.
                updates, memory = optimiser.update(gradient, state.optimiser)
            params = optax.apply_updates(state.params, updates)
            finite = jnp.isfinite(f + dot(params, params))
            params, memory = optax.tree.where(finite, (params, memory), (state.params, state.optimiser))
        progress = state.progress.after_step(per_epoch, diverged=~finite)
        return state._replace(params=params, optimiser=memory, progress=progress), f

    def sample_size(self, total: int) -> int:
        return min(self.batch_size, total)

    def position(self, state: FirstOrderState, total: int) -> float:
        return int(state.progress.steps) / math.ceil(total / self.batch_size)


@dataclasses.dataclass(frozen=True)
class SGD(_FirstOrder):
    """v = momentum v - rate g, then params += v.

    After t steps the rate is lr / (1 + decay t), times a half cosine that reaches 0 after
    `cosine_epochs`. An epoch walks a permutation in mini-batches of `batch_size`.
    """

    name = "sgd"

    lr: float = option(0.01, "sgd: the learning rate. Default 0.01.")
    momentum: float = option(0.0, "sgd: the momentum. Default 0.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_real("momentum", self.momentum, "[0, 1)")

    def _optimiser(self, lr: Any) -> optax.GradientTransformation:
        return optax.chain(optax.scale(-lr), optax.trace(self.momentum))

    def demand(self, model: Footprint, total: int) -> Demand:
        return Demand(copies=3)


@dataclasses.dataclass(frozen=True)
class Adam(_FirstOrder):
    """Adam with beta = 0.9, 0.999 and epsilon = 1e-8. The rate and the mini-batches are as for `SGD`."""

    name = "adam"

    lr: float = option(0.001, "adam: the learning rate. Default 0.001.")

    def _optimiser(self, lr: Any) -> optax.GradientTransformation:
        return optax.adam(lr)
