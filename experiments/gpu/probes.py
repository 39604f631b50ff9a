"""The measurements of `gpu_check`. Each runs in a process of its own, and prints its rows as JSON."""

import json
import math
import resource
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import simplenn_jax as snn

if __name__ == "__main__":
    snn.configure()

import jax
import numpy as np

from experiments import common
from simplenn_jax.base.compiling import compile_seconds, executable
from simplenn_jax.base.machine import processor
from simplenn_jax.base.sizes import format_size
from simplenn_jax.config.solvers import PRODUCTS
from simplenn_jax.curvature import products
from simplenn_jax.objective.api import requested_execution
from simplenn_jax.objective.examples import distribute
from simplenn_jax.objective.values import value_and_gradient
from simplenn_jax.store.networks import network_of
from simplenn_jax.training.loop import run_timed

# What was measured, the result, and whether it is acceptable; None where there is no right answer.
Rows = list[tuple[str, str, bool | None]]
_MEMORY_ERROR, _UNATTRIBUTED = 0.15, 0.5


def device(data: snn.Dataset) -> Rows:
    first = jax.devices()[0]
    name = processor().name if first.platform == "cpu" else first.device_kind
    return [("device", f"{jax.device_count()} x {name}, JAX {jax.__version__}", None)]


def repeats(data: snn.Dataset, net: str, solver: str, **flags: Any) -> Rows:
    """Also the memory, because this process has done nothing before its first run."""
    with tempfile.TemporaryDirectory() as folder:

        def bits(name: str, steps: int, resume: bool = False) -> str:
            model = snn.train(data, net, solver, out=Path(folder, name), steps=steps, resume=resume, **flags)
            return model.result["params_sha256"]

        first, stats = bits("first", 2), jax.local_devices()[0].memory_stats()
        peak = (
            stats["peak_bytes_in_use"] if stats else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        )
        predicted = json.loads(Path(folder, "first", "config.json").read_bytes())["predicted_peak_bytes"]
        again, (_, resumed) = bits("again", 2), (bits("broken", 1), bits("broken", 2, resume=True))
    what, sizes = f"{solver} on {Path(net).name}", f"{format_size(predicted)} and {format_size(peak)}"
    return [
        (f"{what}: the same bits twice", "yes" if again == first else "no", again == first),
        (f"{what}: the same bits after a resume", "yes" if resumed == first else "no", resumed == first),
        (f"{what}: predicted and measured peak", sizes, predicted >= (1 - _MEMORY_ERROR) * peak),
    ]


def coverage(data: snn.Dataset, net: str, solver: str, **flags: Any) -> Rows:
    summary = snn.profile(data, net, solver, **flags).summary
    share = summary["functions"][-1]["total_seconds"] / summary["seconds"]
    return [
        (f"{solver} on {Path(net).name}: unattributed in the profile", f"{share:.0%}", share < _UNATTRIBUTED),
        ("the rate of matrix products", f"{summary['machine_gflops']:,.0f} GFLOP/s", None),
    ]


def _median_seconds(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    program = executable(function, *args)
    return program(*args), statistics.median(run_timed(program, *args)[1] for _ in range(7))


def forms(data: snn.Dataset, net: str, chunk: int) -> Rows:
    network, key = network_of(net, data.dim, len(np.unique(data.labels))), jax.random.key(0)
    objective, params = snn.Objective(network, bsize=chunk), snn.init_params(key, network)
    rows = distribute(
        requested_execution(objective),
        data.images / np.float32(255),
        np.unique(data.labels, return_inverse=True)[1],
    )
    seconds = {"gradient": _median_seconds(value_and_gradient, objective, params, rows)[1]}
    for form in PRODUCTS:
        matrix, building = _median_seconds(
            lambda *a, form=form: products.build(*a, None, form), objective, params, rows
        )
        seconds[form] = building / 30 + _median_seconds(products.multiply, matrix, params)[1]
    each = ", ".join(f"{name} {1e6 * time / len(data):.3g}" for name, time in seconds.items())
    return [(f"{Path(net).name}, chunk {chunk}: µs per image (a build serves 30 products)", each, None)]


def pace(data: snn.Dataset, net: str, modes: dict[str, dict[str, Any]], steps: int, **flags: Any) -> Rows:
    rows: Rows = []
    for name, mode in modes.items():
        loop = common.problem_for(
            data, net, "fast-newton", **flags | mode, horizon=2 * steps, steps=10**6
        ).loop
        began = compile_seconds()
        half = common.until(loop, steps)
        last = common.until(loop, 2 * steps, half)
        step = (last.logbook.seconds - half.logbook.seconds) / (last.steps - half.steps)
        result = f"{1e3 * step:.3g} ms per step; compiling took {compile_seconds() - began:.0f} s"
        rows.append((f"fast-newton on {Path(net).name}, {name}", result, math.isfinite(step)))
    return rows


PROBES = {probe.__name__: probe for probe in (device, repeats, coverage, forms, pace)}


def run(probe: str, data: str, **arguments: Any) -> Rows:
    return PROBES[probe](common.load(data), **arguments)


if __name__ == "__main__":
    print(json.dumps(run(**json.loads(sys.argv[1]))))
