"""The options of our solvers. Each solver inherits its own, and adds the method."""

import dataclasses
import math
from typing import Any, ClassVar

from simplenn_jax.base.errors import InputError, check_choice, check_int, check_real
from simplenn_jax.config.options import option

PRODUCTS = ("stored", "linearised", "recomputed")
# Every solver that has been defined, by its name. Importing `simplenn_jax.solvers` defines ours.
SOLVERS: dict[str, Any] = {}


class SolverOptions:
    """What can be known of a solver without JAX."""

    name: ClassVar[str]
    unit: ClassVar[str] = "epoch"  # What `progress.iteration` counts: "epoch" or "iteration".
    default_limit: ClassVar[int] = 30  # Of those units, where --epoch_max or --iter_max is not given.


def as_solver(solver: Any) -> Any:
    """A `Solver`, from itself or its name."""
    if isinstance(solver, str):
        check_choice("solver", solver, SOLVERS)
        return SOLVERS[solver]()
    if hasattr(solver, "init") and hasattr(solver, "update"):
        raise InputError("an optax transformation is no solver by itself; pass snn.Optax(transformation)")
    if not isinstance(solver, SolverOptions):
        raise InputError(f"the solver must be a name or a snn.Solver, such as FastNewton(), not {solver!r}")
    return solver


@dataclasses.dataclass(frozen=True)
class NewtonOptions:
    GNsize: int | None = option(
        None, "Instances in the curvature's subsample.", shown="5% of DATA, and at least 256"
    )
    xi: float = option(0.1, "CG stops at a residual of xi |g|.")
    CGmax: int = option(250, "The most CG steps.")
    damping: float = option(1.0, "The first damping, also of fast-newton.", flag="lambda")
    shuffle: bool = option(True, "0 takes subsamples in the order of DATA.", kind=int, shown="1")
    drop: float = option(2 / 3, "Multiplies the damping after a well predicted step.", shown="2/3")
    boost: float = option(3 / 2, "Multiplies it after a badly predicted step.", shown="3/2")
    eta: float = option(1e-4, "The line search's sufficient decrease.")
    product: str | None = option(None, "stored, linearised or recomputed.", shown="the fastest that fits")
    preconditioner: str | None = option(None, "kronecker or none.", shown="none, as in simpleNN")
    Jacobian: int | None = option(None, "1 stores the Jacobian; 0 takes the better matrix-free product.")

    def __post_init__(self) -> None:
        if self.GNsize is not None:
            check_int("GNsize", self.GNsize)
        check_real("xi", self.xi, "[0, inf)")
        check_int("CGmax", self.CGmax)
        check_real("lambda (the damping)", self.damping, "[0, inf)")
        check_real("drop", self.drop, "(0, 1]")
        check_real("boost", self.boost, "[1, inf)")
        check_real("eta", self.eta, "[0, 1)")
        check_choice("product", self.product, (*PRODUCTS, None))
        check_choice("preconditioner", self.preconditioner, ("kronecker", "none", None))
        check_choice("shuffle", self.shuffle, (0, 1))
        check_choice("Jacobian", self.Jacobian, (0, 1, None))
        if None not in (self.Jacobian, self.product) and (self.product == "stored") != bool(self.Jacobian):
            raise InputError(f"Jacobian {self.Jacobian} contradicts product {self.product}")
        if self.preconditioner == "none":
            object.__setattr__(self, "preconditioner", None)


@dataclasses.dataclass(frozen=True)
class FastNewtonOptions:
    damping: float = option(1.0, "The first damping.", flag="lambda")
    batch_size: int = option(128, "The first batch size.", flag="first_batch")
    horizon: float | None = option(
        None, "End after this many steps, shortening them to nothing on the way.", kind=int
    )

    def __post_init__(self) -> None:
        check_real("lambda (the damping)", self.damping, "[0, inf)")
        check_int("batch_size", self.batch_size)
        if self.horizon is not None:
            check_int("horizon", self.horizon, most=2**24)


@dataclasses.dataclass(frozen=True)
class LevenbergMarquardtOptions:
    space: str | None = option(
        None,
        "Solve among the weights or the residuals, or in a sketch.",
        shown="the smaller of the first two, if it fits",
    )
    sketch: int | None = option(None, "The dimensions of a sketch.", shown="2048, or 8192 on an accelerator")

    def __post_init__(self) -> None:
        check_choice("space", self.space, ("weights", "residuals", "sketch", None))
        if self.sketch is not None:
            check_int("sketch", self.sketch)
            if self.space not in ("sketch", None):
                raise InputError(f"sketch {self.sketch} contradicts space {self.space}")


@dataclasses.dataclass(frozen=True)
class RateOptions:
    """Adam's options, which SGD has too."""

    lr: float = option(0.001, "The learning rate.")
    _: dataclasses.KW_ONLY
    decay: float = option(0.0, "The rate after t steps is lr / (1 + decay t).")
    batch_size: int = option(128, "The mini-batch.", flag="bsize")
    cosine_epochs: float = option(math.inf, "Lower the rate to 0 along a cosine over this many epochs.")

    def __post_init__(self) -> None:
        check_real("lr", self.lr, "(0, inf)")
        check_real("decay", self.decay, "[0, inf)")
        check_int("the mini-batch size", self.batch_size)
        check_real("cosine_epochs", self.cosine_epochs, "(0, inf]")


@dataclasses.dataclass(frozen=True)
class SGDOptions(RateOptions):
    lr: float = option(0.01, "The learning rate.", shown="0.01 for sgd, and 0.001 for adam")
    momentum: float = option(0.0, "The momentum of sgd.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_real("momentum", self.momentum, "[0, 1)")
