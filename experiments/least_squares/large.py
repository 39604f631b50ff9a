"""Where the exact step ends: 10,000 weights on Poisson's equation, and a CNN that learns its solution."""

import simplenn_jax as snn

snn.configure(float64=True)

import argparse
import json
import resource
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import scipy.fft

from experiments import common
from experiments.least_squares import rivals
from experiments.least_squares.problems import poisson
from simplenn_jax.base.machine import processor
from simplenn_jax.base.sizes import format_size


def wide(args: argparse.Namespace) -> None:
    """Run it once for each number of residuals, because the peak is that of the process."""
    problem = poisson(0, (98, 98), (args.residuals * 9 // 10, args.residuals // 10))
    with tempfile.TemporaryDirectory() as out:
        fit = snn.least_squares(problem.terms, problem.params, time_max=args.seconds, out=out)
        predicted = json.loads(Path(out, "config.json").read_bytes())["predicted_peak_bytes"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"ours: error {problem.error(fit.params):.1e}, {fit.status} after {len(fit.history)} steps")
    print(
        f"{fit.seconds:.0f} s; peak {format_size(peak)}, predicted {format_size(predicted)}",
        flush=True,
    )
    if not args.alone:
        *_, (_, params) = rivals.timed(rivals.lbfgs(problem.terms, problem.params), args.seconds)
        print(f"L-BFGS: error {problem.error(params):.1e}")


def sources_and_solutions(seed: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Of -u'' = f on 32 x 32 points, with zeros around them. The sources are smooth."""
    squares = np.add.outer(*[np.arange(1, 33) ** 2] * 2)[None, :, :, None]
    modes = np.random.default_rng(seed).normal(size=(count, 32, 32, 1)) * np.exp(-squares / 32)
    return tuple(
        scipy.fft.idstn(part, 1, axes=(1, 2), norm="ortho") for part in (10 * modes, 60 * modes / squares)
    )


def cnn(params: Any, x: Any) -> Any:
    """Down to 2 x 2 and up again with skips, in four channels: 936 weights."""

    def layer(x: Any, kernel: Any) -> Any:
        return jax.lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )

    levels = [x]
    for kernel in params["down"]:
        z = levels[-1]
        levels.append(
            jax.numpy.tanh(
                layer(z.reshape(len(z), z.shape[1] // 2, 2, -1, 2, z.shape[3]).mean((2, 4)), kernel)
            )
        )
    z = levels.pop()
    for kernel in params["up"]:
        skip = levels.pop()
        z = layer(jax.image.resize(z, (*skip.shape[:3], z.shape[3]), "linear") + skip, kernel)
    return z


def operator(args: argparse.Namespace) -> None:
    rng, test = np.random.default_rng(0), sources_and_solutions(1, 200)
    shapes = {"down": [(1, 4), *[(4, 4)] * 3], "up": [*[(4, 4)] * 3, (4, 1)]}
    params = {name: [rng.normal(size=(3, 3, *s)) / 6 for s in each] for name, each in shapes.items()}

    def report(name: str, solver: snn.Solver, count: int, dtype: type) -> float:
        start, x, y = jax.tree.map(dtype, (params, *sources_and_solutions(0, count)))
        fit = snn.fit(
            snn.Objective(cnn), solver, start, x, y, key=jax.random.key(0), steps=10**6, time_max=args.seconds
        )
        error = np.linalg.norm(cnn(fit.params, dtype(test[0])) - test[1]) / np.linalg.norm(test[1])
        print(
            f"{name}, {count} images: test error {error:.1e} after {fit.history[-1]['steps']} steps",
            flush=True,
        )
        return fit.history[-1]["steps"]

    for count in (8, 32):
        report("levenberg-marquardt", snn.LevenbergMarquardt(), count, np.float64)
    steps = report("adam, 0.003", snn.Adam(0.003, batch_size=16), 512, np.float32)
    for rate in (0.01, 0.03):
        solver = snn.Optax(optax.adam(optax.cosine_decay_schedule(rate, steps)), 16)
        report(f"adam, {rate} along a cosine", solver, 512, np.float32)


def main() -> None:
    parts = {part.__name__: part for part in (wide, operator)}
    options = common.parser("least_squares.large", __doc__)
    options.add_argument("part", choices=parts)
    options.add_argument("--seconds", type=float, default=300)
    options.add_argument("--residuals", type=int, default=20_000)
    options.add_argument("--alone", action="store_true", help="Leave L-BFGS out.")
    args = options.parse_args()
    print(processor().name, flush=True)
    parts[args.part](args)


if __name__ == "__main__":
    main()
