"""A solver's pure step on batches that the user supplies."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.base.compiling import call
from simplenn_jax.base.errors import InputError, check_int
from simplenn_jax.base.instances import length, rows_at
from simplenn_jax.base.trees import PyTree
from simplenn_jax.config.solvers import as_solver
from simplenn_jax.objective.api import requested_execution
from simplenn_jax.objective.checks import as_instances, as_weights, checked
from simplenn_jax.objective.examples import Examples, Instances, from_arrays
from simplenn_jax.objective.objective import Objective, for_inputs, model_of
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
    recent: PyTree  # Inputs of the last steps. There are none unless the model has running statistics.
    batch_size: int = dataclasses.field(metadata={"static": True})  # Of the first batch, for counting epochs.


class StepInfo(NamedTuple):
    f: Array  # On the batch, before the step, with the regulariser.
    diverged: Array  # Whether the step was not finite, and so was not taken.


def _examples(objective: Objective, batch: Instances) -> Examples:
    return from_arrays(requested_execution(objective), *batch)


def _init(objective: Objective, solver: Solver, params: PyTree, key: Array, batch: Instances) -> StepperState:
    size = length(batch.x)
    rows = jnp.arange(_RECENT if model_of(objective).group > 1 else 0, dtype=jnp.int32) % size
    first = solver.init(objective, params, _examples(objective, batch), key)
    return StepperState(first, key, rows_at(batch.x, rows), size)


def _renewed(recent: Array, x: Array, diverged: Array) -> Array:
    newest = x[:: -(-8 * len(x) // _RECENT)].astype(recent.dtype)
    return jnp.where(diverged, recent, jnp.concatenate([newest, recent])[: len(recent)])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stepper:
    """What `stepper` gives. Its methods are pure, and compile by themselves when called outside `jit`."""

    objective: Objective
    solver: Solver
    instances: int = dataclasses.field(metadata={"static": True})

    def init(
        self, params: PyTree, key: Array, x: PyTree, y: PyTree = None, weights: Any = None
    ) -> StepperState:
        """The first state. The batch shows the shapes and the size of the targets; no step is taken on it."""
        params, batch = as_weights(params), as_instances(x, y, weights)
        return call(_init, checked(self.objective, params, batch.x, batch.y), self.solver, params, key, batch)

    def step(
        self, state: StepperState, x: PyTree, y: PyTree = None, weights: Any = None
    ) -> tuple[StepperState, StepInfo]:
        """With `weights`, a number for each instance, the batch's f takes the weighted mean of the losses."""
        batch = as_instances(x, y, weights)
        objective = checked(self.objective, state.solver.params, batch.x, batch.y)
        return call(Stepper._step, dataclasses.replace(self, objective=objective), state, batch)

    def params(self, state: StepperState) -> PyTree:
        """The weights to use, with running statistics that belong to them."""
        if not length(state.recent):
            return self.solver.result(state.solver)
        objective = for_inputs(self.objective, state.solver.params, state.recent)
        return call(Stepper._with_statistics, dataclasses.replace(self, objective=objective), state)

    def _step(self, state: StepperState, given: Instances) -> tuple[StepperState, StepInfo]:
        batch = dataclasses.replace(_examples(self.objective, given), total=self.instances)
        per_epoch = -(-self.instances // state.batch_size)
        new, f = self.solver.on_batch(self.objective, state.solver, batch, state.key, per_epoch)
        info = StepInfo(f, ~jnp.isfinite(f) | (new.progress.status == code(Status.DIVERGED)))
        recent = jax.tree.map(lambda old, new: _renewed(old, new, info.diverged), state.recent, given.x)
        return dataclasses.replace(state, solver=new, recent=recent), info

    def _with_statistics(self, state: StepperState) -> PyTree:
        data = _examples(self.objective, Instances(state.recent, None))
        return with_statistics(self.objective, self.solver.result(state.solver), data, state.key)


def stepper(objective: Objective, solver: Solver, *, instances: int) -> Stepper:
    """`init`, `step` and `params` for a training loop of your own. The solver's batch size is not used.

    Args:
        solver: Any of ours, or one of your own that defines `on_batch`.
        instances: The size l of the whole data set, which the regulariser is divided by.
    """
    check_int("instances", instances)
    solver = as_solver(solver)
    if type(solver).on_batch is Solver.on_batch:
        raise InputError(f"{solver.name} defines no `on_batch`, which stepper needs")
    return Stepper(objective, solver, instances)
