"""Any optax gradient transformation as a solver."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from simplenn_jax.base.errors import InputError, check_int
from simplenn_jax.base.trees import PyTree, dtype_of
from simplenn_jax.config.options import option
from simplenn_jax.kernels.vectors import dot
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.objective import Objective, model_of
from simplenn_jax.objective.values import only_weights, penalty, value, value_and_gradient
from simplenn_jax.solvers import transformations
from simplenn_jax.solvers.sampling import minibatch, stream
from simplenn_jax.solvers.solver import Progress, Solver


class OptaxState(NamedTuple):
    params: PyTree  # Where the next gradient is taken.
    optimiser: Any  # optax's state.
    epoch_loss: Array  # The mean loss of this epoch's mini-batches so far.
    progress: Progress  # A step is a mini-batch.


class OptaxInfo(NamedTuple):
    batch_loss: Array  # The state's `epoch_loss`, which is without the regulariser.


class OptaxSolver(Solver, abstract=True):
    """Walks through each epoch in mini-batches. A subclass gives the transformation of their gradients."""

    batch_size: int

    def transformation_at(self, steps: Any, per_epoch: int) -> Any:
        raise NotImplementedError

    def init(self, objective: Objective, params: PyTree, data: Examples, key: Array) -> OptaxState:
        zero = jnp.zeros((), dtype_of(params))
        memory = transformations.init(self.transformation_at(zero, 1), params)
        return OptaxState(params, memory, zero, Progress.start())

    def step(
        self, objective: Objective, state: OptaxState, data: Examples, key: Array
    ) -> tuple[OptaxState, OptaxInfo]:
        t = state.progress.steps
        size = self.sample_size(data.total)
        per_epoch = -(-data.total // size)
        batch = minibatch(data, key, t, size, group=model_of(objective).group)
        new, f = self.on_batch(objective, state, batch, key, per_epoch)
        share = batch.count.astype(f.dtype) / (t % per_epoch * size + batch.count).astype(f.dtype)
        loss = state.epoch_loss + share * (f - penalty(objective, batch, state.params) - state.epoch_loss)
        return new._replace(epoch_loss=loss), OptaxInfo(loss)

    def on_batch(
        self, objective: Objective, state: OptaxState, batch: Examples, key: Array, per_epoch: int
    ) -> tuple[OptaxState, Array]:
        noise = stream(key, "noise", state.progress.steps)
        f, gradient = value_and_gradient(objective, state.params, batch, noise)

        def batch_value(params: PyTree) -> Array:
            return value(objective, params, batch, noise)

        with (
            jax.named_scope("update"),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            transformation = self.transformation_at(state.progress.steps.astype(f.dtype), per_epoch)
            updates, memory = transformations.update(
                transformation, gradient, state.optimiser, state.params, f, batch_value
            )
            params = optax.apply_updates(state.params, only_weights(objective, batch, updates))
            finite = jnp.isfinite(f + dot(params, params))
            params, memory = optax.tree.where(finite, (params, memory), (state.params, state.optimiser))
        progress = state.progress.after_step(per_epoch, diverged=~finite)
        return state._replace(params=params, optimiser=memory, progress=progress), f

    def sample_size(self, total: int) -> int:
        return min(self.batch_size, total)

    def position(self, state: OptaxState, total: int) -> float:
        return int(state.progress.steps) / math.ceil(total / self.batch_size)


@dataclasses.dataclass(frozen=True)
class Optax(OptaxSolver):
    """`transformation` gets the gradient of f, with its regulariser, on mini-batches of `batch_size`.

    `evaluation(optimiser_state, params)` gives the weights to return, where they differ from those at
    which gradients are taken. For schedule-free optimisers, SAM and lookahead it need not be given.
    """

    name = "optax"

    transformation: Any = None
    batch_size: int = option(128, "The mini-batch.", flag="bsize")
    evaluation: Callable[[Any, PyTree], PyTree] | None = None

    def __post_init__(self) -> None:
        check_int("the mini-batch size", self.batch_size)
        if isinstance(self.transformation, optax.MultiSteps):
            object.__setattr__(self, "transformation", self.transformation.gradient_transformation())
        if not isinstance(self.transformation, optax.GradientTransformation):
            raise InputError("optax needs a gradient transformation, from Python: Optax(optax.adamw(1e-3))")

    def transformation_at(self, steps: Any, per_epoch: int) -> Any:
        return self.transformation

    def result(self, state: OptaxState) -> PyTree:
        return (self.evaluation or transformations.evaluation_point)(state.optimiser, state.params)
