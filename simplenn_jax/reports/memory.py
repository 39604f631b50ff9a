"""The memory report."""

from typing import Any

import jax
import numpy as np

from simplenn_jax.errors import check_int
from simplenn_jax.memory.layers import account
from simplenn_jax.memory.peak import Workload
from simplenn_jax.memory.plan import best_plan, budget_of, candidates, shortfall
from simplenn_jax.network.network import Network, param_shapes
from simplenn_jax.runs.job import Options, make_options, make_solver
from simplenn_jax.solvers.solver import Solver


def report_for(net: Network, solver: Solver, options: Options, work: Workload) -> dict[str, Any]:
    check_int("instances", work.instances)
    dtype, budget = np.dtype(np.float64 if options.float64 else np.float32), budget_of(options.memory)
    with jax.enable_x64(options.float64):
        work = work._replace(stream=options.stream)
        plans = candidates(
            options.objective(net), solver, param_shapes(net, dtype), work, options.matrix_free
        )
        plan, peak, fits = best_plan(plans, budget)
    accounting = account(net, plan["chunk"], dtype, work.dtype)
    layers = {"layers": [row._asdict() for row in accounting.layers]}
    verdict = {"budget_bytes": budget, "fits": fits, "advice": None if fits else shortfall(peak, budget)}
    return accounting._asdict() | layers | plan | {"parts": peak._asdict()} | verdict


def memory_report(
    net: Network, solver: Solver | str = "newton", instances: int = 50_000, **options: Any
) -> dict[str, Any]:
    """What `simplenn memory --json` prints, for 8-bit images. `options` are those of `train`.

    It allocates no network and needs no data. A run that cannot fit is reported with `fits` False.
    """
    work = Workload(instances, net.input_shape, np.dtype(np.uint8))
    return report_for(net, make_solver(solver), make_options(options), work)
