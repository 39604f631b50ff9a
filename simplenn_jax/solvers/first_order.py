"""SGD and Adam, through optax."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from simplenn_jax.compiling import hyperparameters
from simplenn_jax.errors import check_int, check_real
from simplenn_jax.network.layer import PyTree
from simplenn_jax.objective.examples import Examples, take
from simplenn_jax.objective.objective import Objective, dtype_of, mesh_of
from simplenn_jax.objective.values import dot, penalty, value_and_gradient
from simplenn_jax.solvers.solver import Progress, no_progress, shuffled, stream
from simplenn_jax.solvers.status import Status, first_of


class FirstOrderState(NamedTuple):
    params: PyTree
    optimiser: Any
    order: Array
    epoch_loss: Array
    progress: Progress


class FirstOrderInfo(NamedTuple):
    """The mean over this epoch so far of the mini-batches' loss, without the regulariser."""

    batch_loss: Array


@dataclasses.dataclass(frozen=True)
class _FirstOrder:
    lr: float
    decay: float = dataclasses.field(default=0.0, kw_only=True)
    batch_size: int = dataclasses.field(default=128, kw_only=True)
    cosine_epochs: float = dataclasses.field(default=math.inf, kw_only=True)

    def __post_init__(self) -> None:
        check_real("lr", self.lr, "(0, inf)")
        check_real("decay", self.decay, "[0, inf)")
        check_int("the mini-batch size", self.batch_size)
        check_real("cosine_epochs", self.cosine_epochs, "(0, inf]")

    def _optimiser(self, lr: Any) -> optax.GradientTransformation:
        raise NotImplementedError

    def init(self, objective: Objective, params: PyTree, data: Examples, key: Array) -> FirstOrderState:
        order, loss = jnp.zeros(data.total, jnp.int32), jnp.zeros((), dtype_of(params))
        return FirstOrderState(params, self._optimiser(self.lr).init(params), order, loss, no_progress())

    def step(
        self, objective: Objective, state: FirstOrderState, data: Examples, key: Array
    ) -> tuple[FirstOrderState, FirstOrderInfo]:
        t, size = state.progress.steps, min(self.batch_size, data.total)
        batches = -(-data.total // size)
        epoch, part = jnp.divmod(t, batches)
        order = lax.cond(part == 0, lambda: shuffled(key, epoch, data.total), lambda: state.order)
        ids = order.at[part * size + lax.iota(jnp.int32, size)].get(mode="fill", fill_value=-1)
        batch = take(mesh_of(objective), data, ids)
        f, gradient = value_and_gradient(objective, state.params, batch, stream(key, "noise", t))

        with jax.named_scope("update"):
            time = t.astype(f.dtype)
            cosine = jnp.cos(jnp.pi / 2 * jnp.minimum(time / (batches * self.cosine_epochs), 1)) ** 2
            optimiser = self._optimiser(self.lr / (1 + self.decay * time) * cosine)
            with jax.numpy_dtype_promotion("standard"):  # optax raises a float to an integer power.
                updates, memory = optimiser.update(gradient, state.optimiser)
            params = optax.apply_updates(state.params, updates)
            finite = jnp.isfinite(f + dot(params, params))
            params = optax.tree.where(finite, params, state.params)

        share = batch.count.astype(f.dtype) / (part * size + batch.count).astype(f.dtype)
        loss = state.epoch_loss + share * (f - penalty(objective, data, state.params) - state.epoch_loss)
        progress = Progress(t + 1, (t + 1) // batches, first_of((~finite, Status.DIVERGED)))
        return FirstOrderState(params, memory, order, loss, progress), FirstOrderInfo(loss)

    def result(self, state: FirstOrderState) -> PyTree:
        return state.params

    def position(self, state: FirstOrderState, total: int) -> float:
        return int(state.progress.steps) / math.ceil(total / self.batch_size)


@hyperparameters("lr", "decay", "cosine_epochs", "momentum")
@dataclasses.dataclass(frozen=True)
class SGD(_FirstOrder):
    """v = momentum v - rate g, then params += v.

    After t steps the rate is lr / (1 + decay t), times a half cosine that reaches 0 after
    `cosine_epochs`. An epoch walks a permutation in mini-batches of `batch_size`.
    """

    name: ClassVar[str] = "sgd"

    lr: float = 0.01
    momentum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_real("momentum", self.momentum, "[0, 1)")

    def _optimiser(self, lr: Any) -> optax.GradientTransformation:
        return optax.chain(optax.scale(-lr), optax.trace(self.momentum))


@hyperparameters("lr", "decay", "cosine_epochs")
@dataclasses.dataclass(frozen=True)
class Adam(_FirstOrder):
    """Adam with beta = 0.9, 0.999 and epsilon = 1e-8. The rate and the mini-batches are as for `SGD`."""

    name: ClassVar[str] = "adam"

    lr: float = 0.001

    def _optimiser(self, lr: Any) -> optax.GradientTransformation:
        return optax.adam(lr)
