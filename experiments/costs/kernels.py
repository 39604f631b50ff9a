"""Each compiled convolution's rate on one core, as a share of the processor's limit, and beside XLA's."""

import os

import simplenn_jax as snn

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # XLA would else spread its products over all cores.
snn.configure(1)

import ctypes
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from experiments import common
from simplenn_jax.base.backend import Backend
from simplenn_jax.base.compiling import executable
from simplenn_jax.cli.output import say_table
from simplenn_jax.kernels import compiled, direct
from simplenn_jax.kernels.convolution import convolve, prepared_kernel
from simplenn_jax.kernels.windows import Geometry

# The images, their side, the channels in and out, and the geometry.
LAYERS = {
    "Swift's first": (32, 32, 3, 32, Geometry(3, 1, 1, 2)),
    "Swift3's second": (32, 16, 32, 48, Geometry(3, 1, 1, 2)),
    "Swift3's third": (32, 8, 48, 96, Geometry(3, 1, 1, 1)),
    "Swift3's fourth": (32, 8, 96, 96, Geometry(3, 1, 1, 2)),
    "Swift3's last": (32, 4, 96, 192, Geometry(3, 1, 1, 1)),
    "CNN_4layers' first": (16, 32, 3, 32, Geometry(5, 1, 2, 2)),
    "CNN_7layers' second": (8, 32, 32, 32, Geometry(3, 1, 1, 2)),
    "ResNet's first": (4, 224, 3, 64, Geometry(7, 2, 3, 1)),
    "ResNet, 56 pixels": (4, 56, 64, 64, Geometry(3, 1, 1, 1)),
    "ResNet, stride 2": (8, 28, 128, 256, Geometry(3, 2, 1, 1)),
    "ResNet, 14 pixels": (8, 14, 256, 256, Geometry(3, 1, 1, 1)),
    "ResNet, 7 pixels": (8, 7, 512, 512, Geometry(3, 1, 1, 1)),
}
REPEATS = 6


def limit(instructions: int) -> float:
    """GFLOP/s of a loop with nothing but the innermost product."""
    spin = compiled.library().simplenn_spin
    spin.restype = ctypes.c_double
    began = time.perf_counter()
    return spin(instructions, ctypes.c_int64(2_000_000)) / (time.perf_counter() - began) / 1e9


def seconds(backend: Backend, function: Callable[..., Any], *arrays: Any) -> float:
    """Within a loop, as in training. The barriers keep XLA from dropping or hoisting the work."""

    def once(_: Any, pair: Any) -> Any:
        return lax.optimization_barrier((pair[0], function(*pair[0])))

    def repeated(*arrays: Any) -> Any:
        blank = jax.tree.map(jax.numpy.zeros_like, jax.eval_shape(function, *arrays))
        return lax.fori_loop(0, REPEATS, once, (arrays, blank))[1]

    arrays = jax.device_put(arrays)
    program, times = executable(repeated, *arrays, backend=backend), []
    for _ in range(5):
        began = time.perf_counter()
        jax.block_until_ready(program(*arrays))
        times.append(time.perf_counter() - began)
    return min(times) / REPEATS


def row(name: str, kernels: str) -> list[str]:
    images, side, inputs, outputs, g = LAYERS[name]
    rng, ours = np.random.default_rng(0), Backend("cpu", kernels == "avx512bf16", kernels=kernels)
    x, kernel = (
        rng.normal(size=s).astype("f")
        for s in ((images, side, side, inputs), (g.size, g.size, inputs, outputs))
    )

    def forward(x: Any, kernel: Any, winners: Any) -> Any:
        return direct.convolution(x, kernel, None, winners, g)

    y, winners = forward(x, kernel, None)
    parts = [
        (lambda x, k, dy: forward(x, k, None)),
        (lambda x, k, dy: jax.linear_transpose(lambda x: forward(x, k, winners)[0], x)(dy)),
        (lambda x, k, dy: jax.linear_transpose(lambda k: forward(x, k, winners)[0], k)(dy)),
    ]
    times = [seconds(ours, part, x, kernel, y) for part in parts]

    def by_xla(x: Any, prepared: Any, dy: Any) -> Any:
        y, pull = jax.vjp(lambda x, k: convolve(k, None, x, None, g)[0], x, prepared)
        return y, pull(dy)[inputs <= 4 :]

    xla = ours._replace(kernels="xla")
    prepared = executable(lambda k: prepared_kernel(k, g, x.shape[1:]), kernel, backend=xla)(kernel)
    needed = sum(times) - times[1] * (inputs <= 4)  # A first layer needs no gradient by its input.
    most = max(limit(min(compiled.INSTRUCTION_SETS.index(kernels), 3 if inputs > 4 else 2)) for _ in range(3))
    shares = [2 * y.size * g.pool**2 * g.size**2 * inputs / each / 1e9 / most for each in times]
    return [
        name,
        f"{most:.0f}",
        *(f"{share:.0%}" for share in shares),
        f"{seconds(xla, by_xla, x, prepared, y) / needed:.2f}",
    ]


def main() -> None:
    available = compiled.INSTRUCTION_SETS[1 : compiled.best_instructions() + 1]
    options = common.parser("costs.kernels", __doc__)
    options.add_argument("--sets", nargs="+", choices=available, default=available[-2:])
    for kernels in options.parse_args().sets:
        header = (
            kernels,
            "limit, GFLOP/s",
            "outputs",
            "input's gradient",
            "kernel's gradient",
            "speed over XLA's",
        )
        say_table(header, [row(name, kernels) for name in LAYERS])


if __name__ == "__main__":
    main()
