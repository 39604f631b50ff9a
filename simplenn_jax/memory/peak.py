"""The predicted peak memory of a run: of the whole process on CPU, and of one device elsewhere."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from simplenn_jax.machine import usable_cores
from simplenn_jax.memory.footprint import Footprint
from simplenn_jax.solvers.fast_newton import FastNewton
from simplenn_jax.solvers.first_order import Adam
from simplenn_jax.solvers.newton import NewtonCG

_MB = 2**20
# Python, JAX and the compiler's working memory on CPU, which grows with the size of the programs.
_RUNTIME = 350 * _MB
_PER_OPERATION = 0.025 * _MB
# An accelerator's context and library workspaces.
_DEVICE_RUNTIME = 512 * _MB
# The backlog of one weight matrix in one chunk's gradient.
_PER_MATRIX = 2400
USUAL_CG_STEPS = 30


class Workload(NamedTuple):
    """The data: counts of training, validation and test instances, and one instance's shape and dtype."""

    instances: int
    shape: tuple[int, ...]
    dtype: Any
    held_out: int = 0
    tested: int = 0
    stream: bool = False


class Peak(NamedTuple):
    runtime: int
    data: int
    chunk: int
    curvature: int
    solver: int

    @property
    def total(self) -> int:
        return sum(self)


class _Demand(NamedTuple):
    """What a solver asks of each device."""

    passes: int  # Forward, backward and tangent passes in its compiled programs.
    copies: int  # Of the weights.
    factor_copies: int
    batch: int  # The most instances in one sum.
    gathered: int  # Instances copied out of the data at once.


def _demand(solver: Any, total: int) -> _Demand:
    if isinstance(solver, NewtonCG):
        passes = {"stored": 9, "linearised": 8, "recomputed": 8}[solver.product or "linearised"]
        preconditioned = solver.preconditioner is not None
        return _Demand(passes + 2 * preconditioned, 6, 4 * preconditioned, total, solver.sample_size(total))
    batch = min(solver.batch_size, total)
    if isinstance(solver, FastNewton):
        return _Demand(16, 9, 8, batch, batch)
    return _Demand(3, 5 if isinstance(solver, Adam) else 3, 0, batch, batch)


def backlog(model: Footprint, solver: Any, work: Workload, chunk: int, devices: int, cg_steps: float) -> int:
    """The most that XLA's fastest matrix products (YNNPACK) leave behind in one program on CPU.

    Each queues a task for helper threads. While every core runs a device there is no helper, and the
    tasks stay until the program ends.
    """
    if jax.default_backend() != "cpu" or devices // jax.process_count() < usable_cores():
        return 0
    gradients = work.instances / 3  # An epoch's f is the longest program of the mini-batch solvers.
    if isinstance(solver, NewtonCG):
        product = {"stored": 2 / 3, "recomputed": 5 / 3}.get(solver.product or "", 4 / 3)
        gradients = work.instances + min(cg_steps, solver.CGmax) * product * solver.sample_size(
            work.instances
        )
    return int(_PER_MATRIX * model.matrices * gradients / chunk / jax.process_count())


def predict(model: Footprint, solver: Any, work: Workload, chunk: int, devices: int) -> Peak:
    """`devices` counts all that share the work, in every process."""
    cpu = jax.default_backend() == "cpu"
    # CPU devices share their process's memory.
    here = max(1, devices // jax.process_count()) if cpu else 1
    demand = _demand(solver, work.instances)
    row = math.prod(work.shape) * jax.dtypes.canonicalize_dtype(np.dtype(work.dtype)).itemsize

    held = work.instances + work.held_out
    if cpu:
        data = row * (work.tested + (held if work.stream else held * here // devices))
    else:
        data = 0 if work.stream else row * held // devices
    data += here * (0 if work.stream else 2 * row * demand.gathered) + 16 * work.instances

    size = min(chunk, -(-demand.batch // devices))
    working = size * (model.residuals + 2 * model.largest)
    curvature = demand.factor_copies * model.factors
    if isinstance(solver, NewtonCG):
        sample = -(-demand.gathered // devices)
        small = min(size, sample)
        kept = {"stored": model.stored, "linearised": model.residuals, "recomputed": 0}[
            solver.product or "linearised"
        ]
        curvature += kept * small * -(-sample // small)
        working = max(working, small * (model.residuals + 2 * model.largest + kept))

    runtime = _RUNTIME + _PER_OPERATION * model.operations * demand.passes if cpu else _DEVICE_RUNTIME
    state = here * (demand.copies * model.params + 3 * model.prepared) + (4 * model.params if cpu else 0)
    return Peak(int(runtime), data, here * working, here * curvature, state)
