"""A solver's pure step on batches that the user supplies."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.base.compiling import call
from simplenn_jax.base.errors import InputError, check_int
from simplenn_jax.base.trees import PyTree
from simplenn_jax.config.solvers import as_solver
from simplenn_jax.objective.api import as_arrays, requested_execution
from simplenn_jax.objective.examples import Examples, from_arrays
from simplenn_jax.objective.objective import Objective, as_weights, checked, for_inputs, model_of
from simplenn_jax.objective.statistics import with_statistics
from simplenn_jax.solvers.solver import Solver
from simplenn_jax.solvers.status import Status, code

# Running statistics are measured on this many recent inputs, of which each step renews an eighth.
_RECENT = 256


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StepperState:
    solver: Any  # The solver's own state.
    key: Array
    recent: Array  # Inputs of the last steps. There are none unless the model has running statistics.
    batch_size: int = dataclasses.field(metadata={"static": True})  # Of the first batch, for counting epochs.


class StepInfo(NamedTuple):
    f: Array  # On the batch, before the step, with the regulariser.
    diverged: Array  # Whether the step was not finite, and so was not taken.


def _examples(objective: Objective, x: Array, y: Array) -> Examples:
    return from_arrays(requested_execution(objective), x, y)


def _init(
    objective: Objective, solver: Solver, params: PyTree, key: Array, x: Array, y: Array
) -> StepperState:
    recent = x[jnp.arange(_RECENT if model_of(objective).group > 1 else 0, dtype=jnp.int32) % len(x)]
    return StepperState(solver.init(objective, params, _examples(objective, x, y), key), key, recent, len(x))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stepper:
    """What `stepper` gives. Its methods are pure, and compile by themselves when called outside `jit`."""

    objective: Objective
    solver: Solver
    instances: int = dataclasses.field(metadata={"static": True})

    def init(self, params: PyTree, key: Array, x: Any, y: Any) -> StepperState:
        """The first state. The batch shows the shapes and the size of the targets; no step is taken on it."""
        params, (x, y) = as_weights(params), as_arrays(x, y)
        return call(_init, checked(self.objective, params, x, y), self.solver, params, key, x, y)

    def step(self, state: StepperState, x: Any, y: Any) -> tuple[StepperState, StepInfo]:
        x, y = as_arrays(x, y)
        objective = checked(self.objective, state.solver.params, x, y)
        return call(Stepper._step, dataclasses.replace(self, objective=objective), state, x, y)

    def params(self, state: StepperState) -> PyTree:
        """The weights to use, with running statistics that belong to them."""
        if not len(state.recent):
            return self.solver.result(state.solver)
        objective = for_inputs(self.objective, state.solver.params, state.recent)
        return call(Stepper._with_statistics, dataclasses.replace(self, objective=objective), state)

    def _step(self, state: StepperState, x: Array, y: Array) -> tuple[StepperState, StepInfo]:
        batch = dataclasses.replace(_examples(self.objective, x, y), total=self.instances)
        per_epoch = -(-self.instances // state.batch_size)
        new, f = self.solver.on_batch(self.objective, state.solver, batch, state.key, per_epoch)
        info = StepInfo(f, ~jnp.isfinite(f) | (new.progress.status == code(Status.DIVERGED)))
        recent = state.recent
        if len(recent):
            renewed = jnp.concatenate([x[:: -(-8 * len(x) // _RECENT)].astype(recent.dtype), recent])
            recent = jnp.where(info.diverged, recent, renewed[:_RECENT])
        return dataclasses.replace(state, solver=new, recent=recent), info

    def _with_statistics(self, state: StepperState) -> PyTree:
        data = _examples(self.objective, state.recent, jnp.zeros(_RECENT, jnp.int32))
        return with_statistics(self.objective, self.solver.result(state.solver), data, state.key)


def stepper(objective: Objective, solver: Solver, *, instances: int) -> Stepper:
    """`init`, `step` and `params` for a training loop of your own. The solver's batch size is not used.

    Args:
        solver: `FastNewton`, `SGD`, `Adam` or `Optax`.
        instances: The size l of the whole data set, which the regulariser is divided by.
    """
    check_int("instances", instances)
    solver = as_solver(solver)
    if type(solver).on_batch is Solver.on_batch:
        raise InputError(
            f"{solver.name} needs all the data at once; stepper takes FastNewton, SGD, Adam or Optax"
        )
    return Stepper(objective, solver, instances)
