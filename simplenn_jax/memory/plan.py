"""Choosing the chunk size and the product's form: the fastest that fit, by rule and never by timing."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import psutil

from simplenn_jax.errors import InputError
from simplenn_jax.memory.footprint import Footprint, footprint
from simplenn_jax.memory.peak import USUAL_CG_STEPS, Peak, Workload, backlog, predict
from simplenn_jax.memory.sizes import format_size, host_free, parse_size
from simplenn_jax.network.layer import PyTree
from simplenn_jax.network.network import Network
from simplenn_jax.objective.objective import Objective, chunk_size, mesh_of
from simplenn_jax.solvers.newton import NewtonCG

# The prediction can be low, so this much of a budget is left unplanned.
MARGIN = 0.1
# Storing the Jacobian takes a backward pass an output, and halves each of some 30 products.
_MOST_STORED_OUTPUTS = 32

_MENDS = {
    "runtime": "this is mostly JAX and its compiler, so raise the budget",
    "data": "use fewer images, or more hosts",
    "chunk": "lower --bsize",
    "curvature": "lower --GNsize, or use --product recomputed",
    "solver": "use a smaller network, or fewer --devices on CPU",
}


def free_budget() -> int:
    """What this process may use in all on CPU, or one accelerator has."""
    if jax.default_backend() == "cpu":
        return host_free() + psutil.Process().memory_info().rss
    stats = jax.local_devices()[0].memory_stats()
    return stats["bytes_limit"] - stats["bytes_in_use"]


def _products(objective: Objective, solver: Any, model: Footprint, matrix_free: bool) -> list[str | None]:
    """The allowed forms, fastest first."""
    if not isinstance(solver, NewtonCG):
        return [None]
    if solver.product is not None:
        return [solver.product]
    stores = (
        isinstance(objective.model, Network) and model.outputs <= _MOST_STORED_OUTPUTS and not matrix_free
    )
    return [*(["stored"] if stores else []), "linearised", "recomputed"]


def _with_product(solver: Any, product: str | None) -> Any:
    return solver if product is None else dataclasses.replace(solver, product=product)


def candidates(
    objective: Objective, solver: Any, params: PyTree, work: Workload, matrix_free: bool
) -> Iterator[tuple[dict[str, Any], Peak]]:
    """Each plan with its peak, fastest first. A smaller chunk costs less time than a slower product.

    `most_bytes` is the peak if CG takes all the steps that it may.
    """
    model, devices = footprint(objective, params, work.shape, work.dtype), mesh_of(objective).size
    best = chunk_size(objective)
    chunks = [best >> halvings for halvings in range(1 if objective.bsize else best.bit_length())]
    streams = [work.stream] if work.stream or jax.default_backend() == "cpu" else [False, True]
    products = _products(objective, solver, model, matrix_free)
    for stream, sizes, product in itertools.product(streams, (chunks[:2], chunks[2:]), products):
        for chunk, low_memory in itertools.product(sizes, sorted({objective.low_memory, True})):
            run = model, _with_product(solver, product), work._replace(stream=stream), chunk, devices
            usual, most = (0 if low_memory else backlog(*run, steps) for steps in (USUAL_CG_STEPS, math.inf))
            peak = predict(*run)
            plan = {"chunk": chunk, "product": product, "stream": stream, "low_memory": low_memory}
            plan |= {"peak_bytes": peak.total + usual, "most_bytes": peak.total + most}
            yield plan, peak._replace(runtime=peak.runtime + usual)


def best_plan(plans: Iterator[tuple[dict[str, Any], Peak]], budget: int) -> tuple[dict[str, Any], Peak, bool]:
    """The first plan that fits, or else the smallest; and whether it fits."""
    tried = []
    for plan, peak in plans:
        if plan["most_bytes"] <= budget * (1 - MARGIN):
            return plan, peak, True
        tried.append((plan, peak))
    return *min(tried, key=lambda pair: pair[0]["most_bytes"]), False


def budget_of(memory: str | int | None) -> int:
    return free_budget() if memory is None else min(parse_size(memory), free_budget())


def shortfall(peak: Peak, budget: int) -> str:
    parts = peak._asdict()
    if peak.runtime <= budget * (1 - MARGIN):
        del parts["runtime"]
    part = max(parts, key=parts.__getitem__)
    return (
        f"the run needs {format_size(peak.total / (1 - MARGIN))} of memory with its margin, but the limit is "
        f"{format_size(budget)}; the {part} takes {format_size(parts[part])}: {_MENDS[part]}"
    )


def choose(
    objective: Objective,
    solver: Any,
    params: PyTree,
    work: Workload,
    memory: str | int | None,
    matrix_free: bool = False,
) -> dict[str, Any]:
    """The plan, as JSON values; or a refusal. What the user fixed stays fixed."""
    budget = budget_of(memory)
    plan, peak, fits = best_plan(candidates(objective, solver, params, work, matrix_free), budget)
    if not fits:
        raise InputError(shortfall(peak, budget))
    return plan


def apply_plan(plan: Mapping[str, Any], objective: Objective, solver: Any) -> tuple[Objective, Any]:
    objective = dataclasses.replace(objective, bsize=plan["chunk"], low_memory=plan["low_memory"])
    return objective, _with_product(solver, plan["product"])
