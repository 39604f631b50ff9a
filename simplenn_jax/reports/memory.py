"""The memory report."""

from typing import Any

import jax
import numpy as np

from simplenn_jax.base.errors import check_int
from simplenn_jax.config.config import Config, configured, keyword_flags
from simplenn_jax.models.network.network import Network, param_shapes
from simplenn_jax.reports.layer_memory import account
from simplenn_jax.runs.stages.unseen import twin_instances
from simplenn_jax.solvers.solver import Solver
from simplenn_jax.training.build import numerics_of
from simplenn_jax.training.peak import Workload
from simplenn_jax.training.plan import best_plan, budget_of, candidates, shortfall


def report_for(net: Network, config: Config, work: Workload) -> dict[str, Any]:
    budget, dtype = budget_of(config.hardware.memory), np.dtype(config.hardware.dtype)
    with numerics_of(config):
        plans = candidates(config, net.in_groups(config.learning.group), param_shapes(net, dtype), work)
    plan = best_plan(plans, budget)
    chosen = plan.config.settings()
    accounting = account(net, chosen["chunk"], dtype, work.instance.dtype)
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


def assumed_workload(net: Network, config: Config, instances: int, validated: bool = False) -> Workload:
    """For a report without data."""
    check_int("instances", instances)
    twin = 0 if validated else twin_instances(config, instances)
    return Workload(instances, jax.ShapeDtypeStruct(net.input_shape, np.uint8), twin=twin)


def memory_report(
    net: Network, solver: Solver | str = "newton", instances: int = 50_000, **options: Any
) -> dict[str, Any]:
    """What `simplenn memory --json` prints, for 8-bit images. `options` are those of `train`.

    It allocates no network and needs no data. A run that cannot fit is reported with `fits` False.
    """
    config = configured(keyword_flags(options, solver=solver))
    return report_for(net, config, assumed_workload(net, config, instances))
