"""What the training loop asks of a solver."""

import functools
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from simplenn_jax.base.compiling import hyperparameters
from simplenn_jax.base.errors import InputError, check_choice
from simplenn_jax.base.trees import PyTree
from simplenn_jax.curvature.footprint import Footprint
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.objective import Objective
from simplenn_jax.solvers.status import Status, code, first_of

Record = dict[str, Any]

SOLVERS: dict[str, type["Solver"]] = {}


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

    copies: int = 5  # Of the weights.
    passes: int = 3  # Forward, backward and tangent passes in its compiled programs.
    whole: bool = False  # Whether one of its sums is over all the data.
    curvature_bytes: int = 0  # Kept whatever the sample's size, as factors are.
    instance_bytes: int = 0  # Kept for each instance of the sample.
    longest_step: tuple[float, float] = (0, 0)  # Usually and at most, in gradients of one instance.
    mend: str = "use a smaller network"  # What to do if its curvature does not fit.


class Solver:
    """Subclass it as a frozen dataclass with a `name`, an `init` and a `step`.

    Its fields are its options. Those of type `float` are traced, so changing them compiles nothing.
    """

    name: ClassVar[str]
    unit: ClassVar[str] = "epoch"  # What `progress.iteration` counts: "epoch" or "iteration".
    default_limit: ClassVar[int] = 30  # Of those units, where --epoch_max or --iter_max is not given.
    other_limit_flags: ClassVar[tuple[str, ...]] = ()  # Further spellings of that flag.
    planned: ClassVar[tuple[str, ...]] = ()  # The options that `variants` chooses where they are None.

    def __init_subclass__(cls) -> None:
        hyperparameters(cls)
        if not cls.__name__.startswith("_"):
            cls.name = vars(cls).get("name", cls.__name__.lower())
            SOLVERS[cls.name] = cls

    advice: ClassVar[str] = "check the scale of the pixels (--scale)"  # For a run that went wrong.

    def init(self, objective: Objective, params: PyTree, data: Examples, key: Array) -> Any:
        """The first state: a NamedTuple of arrays and pytrees, with a field `progress`."""
        raise NotImplementedError

    def step(self, objective: Objective, state: Any, data: Examples, key: Array) -> tuple[Any, Any]:
        """One update, and a NamedTuple of scalars for the record. `key` is the same at every step.

        A scalar named `f` is taken for the exact f of `result`, which the loop otherwise computes.
        """
        raise NotImplementedError

    def on_batch(
        self, objective: Objective, state: Any, batch: Examples, key: Array, per_epoch: int
    ) -> tuple[Any, Array]:
        """One update from a given batch, and the batch's f. Define it, and `stepper` takes the solver."""
        raise NotImplementedError

    def stage(self, objective: Objective, state: Any, total: int) -> "Solver":
        """The solver whose `step` runs until the current unit ends. A stage compiles once it is reached."""
        return self

    def last_stage(self, units: int, total: int) -> "Solver":
        """The last stage that a run of `units` can reach. Its `demand` is that of the whole run."""
        return self

    def result(self, state: Any) -> PyTree:
        """The weights to return if training ends here."""
        return state.params

    def position(self, state: Any, total: int) -> float:
        """The units done so far with `total` instances, with their fraction."""
        return float(state.progress.iteration)

    def own_limit(self, total: int) -> float:
        """The units after which it ends by itself."""
        return math.inf

    def sample_size(self, total: int) -> int:
        """The instances that it draws from the data at once: its mini-batch or subsample."""
        return min(128, total)

    def demand(self, model: Footprint, total: int) -> Demand:
        return Demand()

    def variants(self, model: Footprint, total: int) -> list["Solver"]:
        """Itself with every open choice made, in each way that the memory plan may try, fastest first."""
        return [self]

    def revisions(self) -> dict[str, int]:
        """The parts of its method that have changed since format version 1, each with its number."""
        return {}

    def first_lines(self, state: Any) -> list[str]:
        """For the log, before the first step."""
        return []

    def logged(self, record: Record) -> Record:
        """The figures of a record that the log shows."""
        return {name: record[name] for name in ("f", "lambda", "seconds") if record.get(name) is not None}

    def last_lines(self, history: list[Record]) -> list[str]:
        return []


@functools.cache
def _with_defaults(cls: type) -> type:
    return type(cls.__name__, (cls, Solver), {"name": getattr(cls, "name", cls.__name__.lower())})


def as_solver(solver: Any) -> Solver:
    """From a name, or from any object with a solver's `init` and `step`."""
    if isinstance(solver, str):
        check_choice("solver", solver, SOLVERS)
        return SOLVERS[solver]()
    if isinstance(solver, Solver):
        return solver
    if isinstance(solver, optax.GradientTransformation):
        raise InputError("an optax transformation is no solver by itself; pass snn.Optax(transformation)")
    if isinstance(solver, type) or not (hasattr(solver, "init") and hasattr(solver, "step")):
        raise InputError(f"the solver must be a name or a Solver, such as FastNewton(), not {solver!r}")
    adopted: Any = object.__new__(_with_defaults(type(solver)))
    adopted.__dict__.update(vars(solver))
    return adopted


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
