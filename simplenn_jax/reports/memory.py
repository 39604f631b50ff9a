"""The memory report."""

from typing import Any

import jax
import numpy as np

from simplenn_jax.base.errors import check_int
from simplenn_jax.models.network.network import Network, param_shapes
from simplenn_jax.reports.layer_memory import account
from simplenn_jax.runs.prepare import twin_instances
from simplenn_jax.solvers.solver import Solver
from simplenn_jax.training.peak import Workload
from simplenn_jax.training.plan import best_plan, budget_of, candidates, shortfall
from simplenn_jax.training.settings import Settings, keyword_settings


def report_for(net: Network, settings: Settings, work: Workload) -> dict[str, Any]:
    budget = budget_of(settings.memory)
    with jax.enable_x64(settings.float64):
        plan = best_plan(candidates(settings, net, param_shapes(net, settings.dtype), work), budget)
    chosen, accounting = plan.settings.flags(), account(net, plan.settings.chunk, settings.dtype, work.dtype)
    return {
        **accounting._asdict(),
        "layers": [row._asdict() for row in accounting.layers],
        **{name: chosen.get(name) for name in ("chunk", "product", "stream", "low_memory")},
        "peak_bytes": plan.peak.total,
        "most_bytes": plan.most_bytes,
        "parts": plan.peak._asdict(),
        "budget_bytes": budget,
        "fits": plan.fits(budget),
        "advice": None if plan.fits(budget) else shortfall(plan, budget),
    }


def assumed_workload(net: Network, settings: Settings, instances: int, validated: bool = False) -> Workload:
    """For a report without data."""
    check_int("instances", instances)
    twin = 0 if validated else twin_instances(settings, instances)
    return Workload(instances, net.input_shape, np.dtype(np.uint8), twin=twin)


def memory_report(
    net: Network, solver: Solver | str = "newton", instances: int = 50_000, **options: Any
) -> dict[str, Any]:
    """What `simplenn memory --json` prints, for 8-bit images. `options` are those of `train`.

    It allocates no network and needs no data. A run that cannot fit is reported with `fits` False.
    """
    settings = keyword_settings(solver, options)
    return report_for(net, settings, assumed_workload(net, settings, instances))
