"""The predicted peak memory of a run: of the whole process on CPU, and of one device elsewhere."""

from typing import NamedTuple

import jax

from simplenn_jax.base import emitters
from simplenn_jax.base.instances import instance_of, length
from simplenn_jax.base.machine import usable_cores
from simplenn_jax.base.mapped import is_mapped
from simplenn_jax.base.trees import PyTree
from simplenn_jax.curvature.footprint import Footprint
from simplenn_jax.solvers.solver import Solver

_MB = 2**20
# Python, JAX and the compiler's working memory on CPU, which grows with the size of the programs.
_RUNTIME = 350 * _MB
_PER_OPERATION = 0.025 * _MB
# That growth is faster than linear: in a model of this many operations, each costs twice as much.
_DOUBLING_OPERATIONS = 10_000
# A compiled kernel is one operation, and the solver's loops over each array of weights then cost more.
# `_RUNTIME` covers the first few.
_PER_ARRAY, _FREE_ARRAYS = 0.9 * _MB, 8
# How many times as much it is with XLA's newer emitters.
_NEWER_EMITTERS = 5
# Compiling the Kronecker factors' many small operations, and LAPACK for their eigenvectors.
_FACTORS_PROGRAM = 110 * _MB
# An accelerator's context and library workspaces.
_DEVICE_RUNTIME = 512 * _MB
# The backlog of one weight matrix in one chunk's gradient.
_PER_MATRIX = 2400


class Workload(NamedTuple):
    """The data: counts of training, validation and test instances, and the shapes and dtypes of one."""

    instances: int
    instance: PyTree  # Its input.
    held_out: int = 0
    tested: int = 0
    mapped: bool = False  # Whether the inputs are on disk, from where they can be streamed.
    twin: int = 0  # The instances that a second run may train on, while the first is still held.
    other_bytes: int = 0  # What programs that are no part of the loop leave in this process.
    target: PyTree = None  # Unless it is as small as a label.

    @staticmethod
    def of(x: PyTree, val: PyTree = None, y: PyTree = None) -> "Workload":
        held_out = 0 if val is None else length(val)
        mapped = all(map(is_mapped, jax.tree.leaves(x)))
        return Workload(length(x), instance_of(x), held_out, mapped=mapped, target=instance_of(y))


def _bytes_on_device(instance: PyTree) -> int:
    return sum(
        leaf.size * jax.dtypes.canonicalize_dtype(leaf.dtype).itemsize for leaf in jax.tree.leaves(instance)
    )


class Peak(NamedTuple):
    runtime: int
    data: int
    chunk: int
    curvature: int
    solver: int

    @property
    def total(self) -> int:
        return sum(self)


def backlog(model: Footprint, gradients: float, chunk: int, devices: int) -> int:
    """The most that XLA's fastest matrix products (YNNPACK) leave behind on CPU, in a program of `gradients`.

    Each queues a task for helper threads. While every core runs a device there is no helper, and the
    tasks stay until the program ends.
    """
    if jax.default_backend() != "cpu" or devices // jax.process_count() < usable_cores():
        return 0
    return int(_PER_MATRIX * model.matrices * gradients / chunk / jax.process_count())


def predict(model: Footprint, solver: Solver, work: Workload, chunk: int, devices: int, stream: bool) -> Peak:
    """`devices` counts all that share the work, in every process."""
    cpu = jax.default_backend() == "cpu"
    # CPU devices share their process's memory.
    here = max(1, devices // jax.process_count()) if cpu else 1
    demand, gathered = solver.demand(model, work.instances), solver.sample_size(work.instances)
    row = _bytes_on_device(work.instance)

    held = work.instances + work.held_out
    if cpu:
        data = row * (work.tested + (held * (not work.mapped) if stream else held * here // devices))
    else:
        data = 0 if stream else row * held // devices
    data += here * (0 if stream else 2 * row * gathered) + 16 * work.instances
    data += _bytes_on_device(work.target) * held * here // devices

    sample = -(-gathered // devices)
    size, small = min(chunk, -(-work.instances // devices) if demand.whole else sample), min(chunk, sample)
    passing = model.residuals + model.passing
    working = max(size * passing, small * (passing + demand.instance_bytes))
    curvature = demand.curvature_bytes + demand.instance_bytes * small * -(-sample // small)

    per_pass = _PER_OPERATION * model.operations * (1 + model.operations / _DOUBLING_OPERATIONS)
    per_pass *= _NEWER_EMITTERS if emitters.newer_in_use() else 1
    per_pass = max(per_pass, _PER_ARRAY * (model.arrays - _FREE_ARRAYS))
    programs = per_pass * demand.passes + _FACTORS_PROGRAM * demand.has_factors
    runtime = _RUNTIME + work.other_bytes + programs if cpu else _DEVICE_RUNTIME
    # Kernels that are packed for a loop are smaller than `prepared`, and take the place of XLA's forms.
    state = here * (demand.copies * model.params + 3 * model.prepared) + (4 * model.params if cpu else 0)
    return Peak(int(runtime), data, here * working, here * curvature, state)


def twin_bytes(
    model: Footprint, solver: Solver, work: Workload, chunk: int, devices: int, stream: bool
) -> int:
    """What the second run adds. It has its own programs and state, and a copy of its data on the host."""
    if not work.twin:
        return 0
    twin = predict(
        model,
        solver,
        work._replace(instances=work.twin, held_out=0, tested=0, other_bytes=0),
        chunk,
        devices,
        stream,
    )
    cpu = jax.default_backend() == "cpu"
    return twin.solver + twin.data + (twin.runtime - _RUNTIME + twin.data * (not stream) if cpu else 0)
