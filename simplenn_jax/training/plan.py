"""Choosing the chunk size and the solver's variant: the fastest that fit, by rule and never by timing."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import psutil

from simplenn_jax.base.backend import multiplying
from simplenn_jax.base.compiling import compiling
from simplenn_jax.base.errors import InputError
from simplenn_jax.base.sizes import format_size, host_free, parse_size
from simplenn_jax.base.trees import PyTree, dtype_of
from simplenn_jax.config.config import Config
from simplenn_jax.curvature.footprint import Footprint, footprint
from simplenn_jax.models.protocol import Predictor
from simplenn_jax.objective.execution import execution_for
from simplenn_jax.training.hosts import from_leader
from simplenn_jax.training.peak import Peak, Workload, backlog, predict, twin_bytes

# The prediction can be low, so this much of a budget is left unplanned.
MARGIN = 0.1

_MENDS = {
    "runtime": "this is mostly JAX and its compiler, so raise the budget",
    "data": "save the images as a uint8 .npy file or a folder, which can be streamed from disk",
    "chunk": "lower --chunk, which holds whole groups of batch normalisation, and so perhaps --group",
    "curvature": "lower --GNsize or use --product recomputed; without those options, use a smaller network",
    "solver": "use a smaller network, or fewer --devices on CPU",
    "twin": "it serves --calibrate, so give --val or turn that off (--no_calibrate)",
}


class Plan(NamedTuple):
    config: Config  # With no choice left open.
    peak: Peak  # With the backlog of a usual step.
    longest_bytes: int  # The total with that of the longest step instead.
    twin_bytes: int

    @property
    def most_bytes(self) -> int:
        return self.longest_bytes + self.twin_bytes

    def fits(self, budget: int) -> bool:
        return self.most_bytes <= budget * (1 - MARGIN)


def free_budget() -> int:
    """What this process may use in all on CPU, or one accelerator has."""
    stats = None if jax.default_backend() == "cpu" else jax.local_devices()[0].memory_stats()
    if not stats or not stats.get("bytes_limit"):  # Some accelerators and allocators keep no figures.
        return host_free() + psutil.Process().memory_info().rss
    return stats["bytes_limit"] - stats["bytes_in_use"]


def budget_of(memory: str | int | None) -> int:
    return free_budget() if memory is None else min(parse_size(memory), free_budget())


def _choices(config: Config, chunks: list[int], solvers: list[Any], work: Workload) -> Iterator[Config]:
    """Fastest first: a smaller chunk costs less time than a slower variant. What is given stays."""
    hardware, cpu = config.hardware, jax.default_backend() == "cpu"
    streams = sorted({hardware.stream, hardware.stream or not cpu})
    # On CPU, streaming from disk costs little and changes no bit, so it comes before every other choice.
    from_disk = (True,) if work.mapped and cpu and not hardware.stream else ()
    for outer, sizes, solver in itertools.product(streams, (chunks[:2], chunks[2:]), solvers):
        inner = itertools.product(sizes, sorted({hardware.low_memory, True}), (outer, *from_disk))
        for chunk, low_memory, stream in inner:
            yield config.with_flags(solver=solver, chunk=chunk, stream=stream, low_memory=low_memory)


def _plan(config: Config, costs: Footprint, work: Workload, devices: int) -> Plan:
    hardware, stage = config.hardware, config.solver.stage(config.limit, work.instances, False)
    assert hardware.chunk is not None
    layout = costs, stage, work, hardware.chunk, devices, hardware.stream
    peak = predict(*layout)
    # An epoch's f costs a third of its gradients, and may be the longest program.
    usual, most = (
        0
        if hardware.low_memory
        else backlog(costs, max(gradients, work.instances / 3), hardware.chunk, devices)
        for gradients in stage.demand(costs, work.instances).longest_step
    )
    return Plan(config, peak._replace(runtime=peak.runtime + usual), peak.total + most, twin_bytes(*layout))


def candidates(config: Config, model: Predictor, params: PyTree, work: Workload) -> list[Plan]:
    """`params` may be abstract, so that nothing is allocated before it is known to fit."""
    with compiling(), multiplying(config.hardware.bfloat16):
        costs = footprint(model, params, work.instance)
    given = config.hardware.chunk
    mesh, best, _ = execution_for(model, given, config.hardware.devices)
    chunks = [best >> halvings for halvings in range(1 if given else best.bit_length())]
    chunks = [chunk for chunk in chunks if chunk % model.group == 0]
    solvers = config.solver.variants(costs, work.instances)
    return [_plan(choice, costs, work, mesh.size) for choice in _choices(config, chunks, solvers, work)]


def best_plan(plans: list[Plan], budget: int) -> Plan:
    """The first plan that fits, or else the smallest."""
    return next((plan for plan in plans if plan.fits(budget)), min(plans, key=lambda plan: plan.most_bytes))


def shortfall(plan: Plan, budget: int) -> str:
    parts = plan.peak._asdict() | {"twin": plan.twin_bytes}
    if plan.peak.runtime <= budget * (1 - MARGIN):
        del parts["runtime"]
    part, need = max(parts, key=parts.__getitem__), format_size(plan.most_bytes / (1 - MARGIN))
    return (
        f"the run needs {need} of memory with its margin, but the limit is {format_size(budget)}; "
        f"the {part} takes {format_size(parts[part])}: {_MENDS[part]}"
    )


def planned(config: Config, model: Predictor, params: PyTree, work: Workload) -> Plan:
    """The best plan, or a refusal. Every process gets the leader's."""
    if jax.default_backend() == "tpu" and dtype_of(params) == "float64":
        raise InputError("a TPU has no float64; leave out --float64, or set JAX_PLATFORMS=cpu")
    plans = candidates(config, model, params, work)

    def place() -> int:
        budget = budget_of(config.hardware.memory)
        if not (plan := best_plan(plans, budget)).fits(budget):
            raise InputError(shortfall(plan, budget))
        return plans.index(plan)

    return plans[from_leader(place)]
