"""Our f, gradient, Gauss-Newton product and Newton iteration beside PyTorch's, alternating in one run."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import simplenn_jax as snn

snn.configure(cache=False)

import jax
import numpy as np

from experiments import common
from experiments.costs import torch_peer
from simplenn_jax.base.compiling import call, executable
from simplenn_jax.cli.output import say_table
from simplenn_jax.objective.api import requested_execution
from simplenn_jax.objective.examples import distribute
from simplenn_jax.objective.values import value, value_and_gradient
from simplenn_jax.reports.hlo import read_operations
from simplenn_jax.store.record import environment
from simplenn_jax.training.machine_rate import matrix_product_rate

# The network, its input, the images in a timed call, and those in a Newton iteration.
CASES = [
    ("CNN_4layers", (28, 28, 1), 768, 3000),
    ("CNN_4layers", (32, 32, 3), 512, 3000),
    ("CNN_7layers", (32, 32, 3), 128, 1000),
]


def seconds(function: Callable[[], Any]) -> float:
    time.sleep(0.02)  # Lets the other library's threads stop spinning.
    began = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - began


def check_agreement(ours: Any, theirs: torch_peer.Tensors) -> None:
    pairs = list(zip(torch_peer.tensors(ours), theirs, strict=True))
    if sum(float((a - b).norm()) for a, b in pairs) > 0.01 * sum(float(b.norm()) for _, b in pairs):
        raise AssertionError("the two libraries compute different things")


def multiplied(objective: snn.Objective, params: Any, x: np.ndarray, y: np.ndarray) -> float:
    """The FLOPs per image of the products in the compiled gradient, and not those of a textbook's formula.

    It compiles for one chunk of two sizes, so that the work which is done once per pass drops out.
    """

    def flops(count: int) -> int:
        execution = requested_execution(dataclasses.replace(objective, bsize=count, devices=1))
        data = distribute(execution, x[:count], y[:count])
        program = executable(value_and_gradient, objective, params, data)
        return sum(operation.flops for operation in read_operations(program.as_text()).values())

    return (flops(16) - flops(8)) / 8


def run_case(
    name: str, dim: tuple[int, int, int], count: int, instances: int, rounds: int
) -> dict[str, list]:
    """For each piece of work, pairs of our and PyTorch's seconds per image."""
    net, (images, labels) = snn.preset(name, dim), common.sample_images(instances, dim)
    x_all = (images / 255 - images.mean(0) / 255).astype(np.float32)
    params, x, y = snn.init_params(jax.random.key(0), net), x_all[:count], labels[:count]
    objective, peer = snn.Objective(net, C=np.inf), torch_peer.Peer(net, params, x, y)
    data = distribute(requested_execution(objective), x, y)
    stored, linearised = (snn.gauss_newton(objective, params, x, y, jacobian) for jacobian in (True, False))
    ours = {
        "f": lambda: call(value, objective, params, data),
        "gradient": lambda: snn.value_and_grad(objective, params, x, y)[1],
        "product, stored": lambda: stored(params),
        "product, linearised": lambda: linearised(params),
    }
    theirs = {}
    for work in ("f", "gradient", "product"):
        forms = [functools.partial(getattr(peer, work), size) for size in torch_peer.CHUNKS]
        theirs[work] = min(forms, key=lambda form: min(seconds(form) for _ in range(2)))
    ours["f"]()
    for work in list(ours)[1:]:
        check_agreement(ours[work](), theirs[work.split(",")[0]]())

    pairs: dict[str, list] = {work: [] for work in (*ours, "Newton iteration")}
    clock, solver, limits, flops = [0.0], snn.NewtonCG(), [], multiplied(objective, params, x, y)

    def alternate(record: dict[str, Any]) -> None:
        clock.append(record["seconds"])
        if record["iteration"] == 1:  # Its time includes the first gradient.
            return
        rate = {work: seconds(function) / count for work, function in theirs.items()}
        for work, function in ours.items():
            pairs[work].append((seconds(function) / count, rate[work.split(",")[0]]))
        limits.append(matrix_product_rate(data.execution.mesh))
        products = record["cg_steps"] * solver.sample_size(instances) / instances
        equal_work = rate["gradient"] + record["trials"] * rate["f"] + products * rate["product"]
        pairs["Newton iteration"].append(((clock[-1] - clock[-2]) / instances, equal_work))

    fit = snn.fit(
        snn.Objective(net),
        solver,
        params,
        x_all,
        labels,
        key=jax.random.key(0),
        steps=rounds + 1,
        callback=alternate,
    )
    print(f"{name} {dim}: CG steps {[record['cg_steps'] for record in fit.history[1:]]}", flush=True)
    shares = [flops / ours / limit / 1e9 for (ours, _), limit in zip(pairs["gradient"], limits, strict=True)]
    print(
        f"the gradient multiplies {flops / 1e6:.1f} MFLOP per image, at {statistics.median(shares):.0%} "
        f"of the {statistics.median(limits):.0f} GFLOP/s that square matrices reach in the same rounds\n"
        f"the Newton step compiled in {fit.compile_seconds:.1f} s"
    )
    return pairs


def main() -> None:
    options = common.parser("costs.bench", __doc__)
    options.add_argument("--rounds", type=int, default=7)
    args, names, ratios = options.parse_args(), [], []
    print(f"{environment()['devices']['kind']}, {jax.device_count()} devices")
    print(f"JAX {jax.__version__}, PyTorch {torch_peer.torch.__version__}")
    for name, dim, count, instances in CASES:
        rows = []
        for work, times in run_case(name, dim, count, instances, args.rounds).items():
            ours, theirs = (statistics.median(column) for column in zip(*times, strict=True))
            speedups = sorted(b / a for a, b in times)
            spread = f"{statistics.median(speedups):.2f} ({speedups[0]:.2f} to {speedups[-1]:.2f})"
            rows.append((work, f"{ours * 1e6:.0f}", f"{theirs * 1e6:.0f}", spread))
            names.append(f"{name} {dim[0]}x{dim[1]}x{dim[2]}: {work}")
            ratios.append(statistics.median(speedups))
        say_table(("microseconds per image", "ours", "PyTorch", "speed-up (range)"), rows)
    common.bar_figure(args.out / "bench.png", names, ratios, "speed-up over PyTorch", mark=1)


if __name__ == "__main__":
    main()
