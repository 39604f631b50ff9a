"""The ways in which a run ends."""

import enum

import jax.numpy as jnp
from jax import Array


class Status(enum.StrEnum):
    # Checkpoints hold a status by its place in this list, so new ones go at the end.
    RUNNING = "running"
    CONVERGED = "converged"
    NO_DECREASE = "no_decrease"
    DIVERGED = "diverged"
    ITERATION_LIMIT = "iteration_limit"
    TIME_LIMIT = "time_limit"
    STOPPED = "stopped"
    INTERRUPTED = "interrupted"
    OUT_OF_MEMORY = "out_of_memory"
    FAILED = "failed"
    NO_IMPROVEMENT = "no_improvement"

    @property
    def message(self) -> str:
        return _MESSAGES[self]

    @property
    def failed(self) -> bool:
        return self in (Status.DIVERGED, Status.OUT_OF_MEMORY, Status.FAILED)

    @property
    def is_unfinished(self) -> bool:
        """Whether a resume would go on."""
        return self in (Status.INTERRUPTED, Status.OUT_OF_MEMORY, Status.FAILED)


_MESSAGES = {
    Status.RUNNING: "still running",
    Status.CONVERGED: "the gradient is zero to within rounding",
    Status.NO_DECREASE: "no step decreases f any more; float64 or a larger GNsize may go further",
    Status.DIVERGED: "f grew tenfold or is not finite, and the last finite model is kept; try a lower "
    "learning rate (--lr), or check the scale of the data (--scale)",
    Status.ITERATION_LIMIT: "the limit of iterations, epochs or steps was reached",
    Status.TIME_LIMIT: "the time limit was reached",
    Status.STOPPED: "the callback asked to stop",
    Status.INTERRUPTED: "interrupted; go on with --resume",
    Status.OUT_OF_MEMORY: "out of memory; lower --memory or --chunk",
    Status.FAILED: "an error ended the run; once it is mended, go on with --resume",
    Status.NO_IMPROVEMENT: "the model on validation data has not improved for --patience records",
}


def code(status: Status) -> Array:
    """The status as compiled code carries it."""
    return jnp.int32(list(Status).index(status))


def from_code(value: Array) -> Status:
    return list(Status)[int(value)]


def first_of(*cases: tuple[Array, Status]) -> Array:
    """The code of the first status whose condition holds, or else of RUNNING."""
    return jnp.select([holds for holds, _ in cases], [code(s) for _, s in cases], code(Status.RUNNING))
