"""What the training loop asks of a solver."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.base.compiling import hyperparameters
from simplenn_jax.base.trees import PyTree
from simplenn_jax.config.solvers import SOLVERS, SolverOptions
from simplenn_jax.curvature.footprint import Footprint
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.objective import Objective
from simplenn_jax.solvers.status import Status, code, first_of

Record = dict[str, Any]


class Progress(NamedTuple):
    """The field `progress` of every solver's state."""

    steps: Array  # Calls of `step` so far.
    iteration: Array  # Completed units: iterations or epochs. Each gets a record.
    status: Array  # The code of a `Status`.

    @staticmethod
    def start() -> "Progress":
        return Progress(jnp.int32(0), jnp.int32(0), code(Status.RUNNING))

    def after_step(
        self, steps_per_unit: int = 1, *, diverged: Any = False, converged: Any = False
    ) -> "Progress":
        status = first_of((jnp.bool_(diverged), Status.DIVERGED), (jnp.bool_(converged), Status.CONVERGED))
        return Progress(self.steps + 1, (self.steps + 1) // steps_per_unit, status)


class Demand(NamedTuple):
    """What a solver asks of each device's memory. The defaults are Adam's."""

    copies: int = 4  # Of the weights.
    passes: int = 3  # Forward, backward and tangent passes in its compiled programs.
    whole: bool = False  # Whether one of its sums is over all the data.
    curvature_bytes: int = 0  # Kept whatever the sample's size, as factors are.
    instance_bytes: int = 0  # Kept for each instance of the sample.
    longest_step: tuple[float, float] = (0, 0)  # Usually and at most, in gradients of one instance.
    has_factors: bool = False  # Whether it decomposes Kronecker factors.


class Solver(SolverOptions):
    """Subclass it as a frozen dataclass with a `name`, an `init` and a `step`.

    Its fields are its options. Those of type `float` are traced, so changing them compiles nothing. It may
    also declare its `unit` of progress, "epoch" or "iteration", and its `default_limit` of those.
    """

    def __init_subclass__(cls, abstract: bool = False) -> None:
        hyperparameters(cls)
        if not abstract:
            cls.name = vars(cls).get("name", cls.__name__.lower())
            SOLVERS[cls.name] = cls

    def init(self, objective: Objective, params: PyTree, data: Examples, key: Array) -> Any:
        """The first state: a NamedTuple of arrays and pytrees, with a field `progress`."""
        raise NotImplementedError

    def step(self, objective: Objective, state: Any, data: Examples, key: Array) -> tuple[Any, Any]:
        """One update, and a NamedTuple of scalars for the record. `key` is the same at every step.

        A scalar named `f` is taken for the exact f of `result`, which the loop otherwise computes. One named
        `passes` stands for the method of that name.
        """
        raise NotImplementedError

    def on_batch(
        self, objective: Objective, state: Any, batch: Examples, key: Array, per_epoch: int
    ) -> tuple[Any, Array]:
        """One update from a given batch, and the batch's f. Define it, and `stepper` takes the solver."""
        raise NotImplementedError

    def stage(self, unit: int, total: int, is_random: bool) -> "Solver":
        """The solver whose `step` runs in this unit, from 1. A stage compiles once it is reached."""
        return self

    def result(self, state: Any) -> PyTree:
        """The weights to return if training ends here."""
        return state.params

    def position(self, state: Any, total: int) -> float:
        """The units done so far with `total` instances, with their fraction."""
        return float(state.progress.iteration)

    def passes(self, state: Any, history: Sequence[Record], total: int) -> float:
        """How often it has gone through the data, in passes of any kind. `history` ends in this state."""
        return self.position(state, total)

    def sample_size(self, total: int) -> int:
        """The instances that it draws from the data at once: its mini-batch or subsample."""
        return min(128, total)

    def demand(self, model: Footprint, total: int) -> Demand:
        return Demand()

    def variants(self, model: Footprint, total: int) -> list["Solver"]:
        """Itself with every open choice made, in each way that the memory plan may try, fastest first."""
        return [self]


def start(solver: Solver, objective: Objective, params: PyTree, data: Examples, key: Array) -> Any:
    with jax.named_scope("init"):
        return solver.init(objective, params, data, key)


def advance(
    solver: Solver, objective: Objective, state: Any, data: Examples, key: Array, steps: Array
) -> tuple[Any, Any]:
    """Up to `steps` steps, but not past the end of an iteration or epoch. The info is the last step's."""
    begun = state.progress

    @jax.jit  # So that the shapes below and the loop share one trace.
    def step(state: Any) -> tuple[Any, Any]:
        with jax.named_scope(solver.name):
            return solver.step(objective, state, data, key)

    def goes_on(carry: tuple[Any, Any]) -> Array:
        now = carry[0].progress
        unfinished = (now.iteration == begun.iteration) & (now.status == code(Status.RUNNING))
        return unfinished & (now.steps - begun.steps < steps)

    info = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, state)[1])
    return lax.while_loop(goes_on, lambda carry: step(carry[0]), (state, info))
