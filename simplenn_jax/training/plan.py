"""Choosing the chunk size and the solver's variant: the fastest that fit, by rule and never by timing."""

import dataclasses
import itertools
from typing import NamedTuple

import jax
import psutil

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.sizes import format_size, host_free, parse_size
from simplenn_jax.base.trees import PyTree
from simplenn_jax.curvature.footprint import footprint
from simplenn_jax.models.protocol import Predictor
from simplenn_jax.objective.execution import execution_for
from simplenn_jax.training.hosts import from_leader
from simplenn_jax.training.peak import Peak, Workload, backlog, predict, twin_bytes
from simplenn_jax.training.settings import Settings

# The prediction can be low, so this much of a budget is left unplanned.
MARGIN = 0.1

_MENDS = {
    "runtime": "this is mostly JAX and its compiler, so raise the budget",
    "data": "save the images as a uint8 .npy file or a folder, which can be streamed from disk",
    "chunk": "lower --chunk",
    "solver": "use a smaller network, or fewer --devices on CPU",
    "twin": "it serves --calibrate, so give --val or turn that off (--no_calibrate)",
}


class Plan(NamedTuple):
    settings: Settings  # With no choice left open.
    peak: Peak  # With the backlog of a usual step.
    longest_bytes: int  # The total with that of the longest step instead.
    twin_bytes: int
    mend: str  # The solver's advice, if its curvature does not fit.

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


def candidates(settings: Settings, model: Predictor, params: PyTree, work: Workload) -> list[Plan]:
    """Fastest first: a smaller chunk costs less time than a slower variant. Given settings stay."""
    costs = footprint(model, params, jax.ShapeDtypeStruct(work.shape, work.dtype))
    mesh, best, _ = execution_for(model, settings.chunk, settings.devices)
    chunks = [best >> halvings for halvings in range(1 if settings.chunk else best.bit_length())]
    chunks = [chunk for chunk in chunks if chunk % model.group == 0]
    streams = sorted({settings.stream, settings.stream or jax.default_backend() != "cpu"})
    variants, plans = settings.solver.variants(costs, work.instances), []
    # On CPU, streaming from disk costs little and changes no bit, so it comes before every other choice.
    inner = (True,) if work.mapped and jax.default_backend() == "cpu" and not settings.stream else ()
    for outer, sizes, solver in itertools.product(streams, (chunks[:2], chunks[2:]), variants):
        stage = solver.last_stage(settings.limit, work.instances)
        demand = stage.demand(costs, work.instances)
        # An epoch's f costs a third of its gradients, and may be the longest program.
        longest = [max(gradients, work.instances / 3) for gradients in demand.longest_step]
        for chunk, low_memory, stream in itertools.product(
            sizes, sorted({settings.low_memory, True}), (outer, *inner)
        ):
            peak = predict(costs, stage, work, chunk, mesh.size, stream)
            usual, most = (
                0 if low_memory else backlog(costs, length, chunk, mesh.size) for length in longest
            )
            twin = twin_bytes(costs, stage, work, chunk, mesh.size, stream)
            chosen = dataclasses.replace(
                settings, solver=solver, chunk=chunk, stream=stream, low_memory=low_memory
            )
            usual_peak = peak._replace(runtime=peak.runtime + usual)
            plans.append(Plan(chosen, usual_peak, peak.total + most, twin, demand.mend))
    return plans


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
        f"the {part} takes {format_size(parts[part])}: {_MENDS.get(part, plan.mend)}"
    )


def choose(settings: Settings, model: Predictor, params: PyTree, work: Workload) -> Plan:
    """The best plan, or a refusal. Every process gets the leader's."""
    plans = candidates(settings, model, params, work)

    def place() -> int:
        budget = budget_of(settings.memory)
        if not (plan := best_plan(plans, budget)).fits(budget):
            raise InputError(shortfall(plan, budget))
        return plans.index(plan)

    return plans[from_leader(place)]
