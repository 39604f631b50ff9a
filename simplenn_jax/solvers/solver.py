"""What the training loop asks of a solver."""

from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.network.layer import PyTree
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.objective import Objective
from simplenn_jax.solvers.status import Status, code


class Progress(NamedTuple):
    """Steps taken, iterations or epochs completed, and the code of a `Status`."""

    steps: Array
    iteration: Array
    status: Array


def no_progress() -> Progress:
    return Progress(jnp.int32(0), jnp.int32(0), code(Status.RUNNING))


class Solver(Protocol):
    """Hyperparameters and pure functions. Every state has a field `progress`."""

    name: ClassVar[str]

    def init(self, objective: Objective, params: PyTree, data: Examples, key: Array) -> Any: ...

    def step(self, objective: Objective, state: Any, data: Examples, key: Array) -> tuple[Any, Any]:
        """One update, and a NamedTuple of scalars that describe it."""
        ...

    def result(self, state: Any) -> PyTree:
        """The weights to return if training ends here."""
        ...

    def position(self, state: Any, total: int) -> float:
        """Iterations, or epochs over `total` instances, done so far, with their fraction."""
        ...


# Each use of randomness has its own stream, a function of the key and a step or epoch number alone.
_STREAMS = ("order", "noise", "curvature")


def stream(key: Array, name: str, number: Array | int) -> Array:
    return jax.random.fold_in(jax.random.fold_in(key, _STREAMS.index(name)), number)


def shuffled(key: Array, number: Array | int, total: int) -> Array:
    with jax.named_scope("shuffle"):
        return jax.random.permutation(stream(key, "order", number), jnp.arange(total, dtype=jnp.int32))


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
