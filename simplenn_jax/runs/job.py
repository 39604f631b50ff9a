"""What to train: data, network, solver and options, checked against one another."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from simplenn_jax.data.dataset import Dataset
from simplenn_jax.errors import InputError, check_choice, check_int, check_real
from simplenn_jax.memory.sizes import parse_size
from simplenn_jax.network.files import read_network
from simplenn_jax.network.layer import Shape
from simplenn_jax.network.network import Network
from simplenn_jax.network.presets import PRESETS, preset
from simplenn_jax.objective.augment import Augment
from simplenn_jax.objective.losses import LOSSES
from simplenn_jax.objective.objective import Objective
from simplenn_jax.runs.loop import Limits
from simplenn_jax.runs.model import Model
from simplenn_jax.solvers.fast_newton import FastNewton
from simplenn_jax.solvers.first_order import SGD, Adam
from simplenn_jax.solvers.newton import NewtonCG
from simplenn_jax.solvers.solver import Solver

SOLVERS: dict[str, Any] = {solver.name: solver for solver in (NewtonCG, FastNewton, SGD, Adam)}
_DEFAULT_STEPS = {"newton": 100, "fast-newton": 30, "sgd": 500, "adam": 500}


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword options of `train`. All but `steps` and `matrix_free` are flags of the same name."""

    loss: str = "mse"
    C: float = 0.01
    seed: int = 0
    steps: int | None = None
    time_max: float | None = None
    float64: bool = False
    scale: float | None = None
    flip: bool = False
    shift: int = 0
    chunk: int | None = None
    devices: Any = None
    memory: str | int | None = None
    stream: bool = False
    low_memory: bool = False
    matrix_free: bool = False

    def __post_init__(self) -> None:
        check_choice("loss", self.loss, LOSSES)
        check_real("C", self.C, "(0, inf]")
        check_int("seed", self.seed, least=0)
        check_int("shift", self.shift, least=0)
        Limits(self.steps or 0, self.time_max)
        if self.scale is not None:
            check_real("scale", self.scale, "(0, inf)")
        if self.chunk is not None:
            check_int("the chunk size (bsize)", self.chunk)
        if self.memory is not None:
            parse_size(self.memory)

    def objective(self, net: Network) -> Objective:
        if self.shift >= min(net.input_shape[:2]):
            raise InputError(f"a shift of {self.shift} moves images of shape {net.input_shape} out of sight")
        augment = Augment(self.flip, self.shift) if self.flip or self.shift else None
        return Objective(net, self.loss, self.C, self.chunk, self.devices, augment, self.low_memory)

    def limits(self, solver: Solver) -> Limits:
        return Limits(_DEFAULT_STEPS[solver.name] if self.steps is None else self.steps, self.time_max)


@dataclasses.dataclass(frozen=True)
class Job:
    """`val` is data, or the share of `data` to hold out. `net` may be a preset's name or a file."""

    data: Dataset
    net: Network | str | os.PathLike[str] | None
    solver: Solver
    options: Options
    val: Dataset | float | None = None
    test: Dataset | None = None
    init: Model | None = None

    def on(self, devices: Any) -> "Job":
        return dataclasses.replace(self, options=dataclasses.replace(self.options, devices=devices))


def make_solver(solver: Solver | str) -> Solver:
    if not isinstance(solver, str):
        return solver
    check_choice("solver", solver, SOLVERS)
    return SOLVERS[solver]()


def make_options(options: dict[str, Any]) -> Options:
    for name in options:
        check_choice("option", name, [field.name for field in dataclasses.fields(Options)])
    return Options(**options)


def is_network_file(net: Any) -> bool:
    return (
        not isinstance(net, Network | None)
        and net not in PRESETS
        and bool(Path(net).suffix or Path(net).is_file())
    )


def resolve_network(net: Any, dim: Shape | None, classes: int) -> Network:
    if isinstance(net, Network):
        return net
    if is_network_file(net):
        return read_network(net, dim, classes)
    if dim is None:
        raise InputError("the image size is unknown; give --dim H W C")
    return preset(net or "CNN_4layers", dim, classes)
