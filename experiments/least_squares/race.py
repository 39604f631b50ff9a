"""Our error against time beside Adam, L-BFGS, Optimistix and a plain Levenberg-Marquardt, in float64."""

import simplenn_jax as snn

snn.configure(float64=True)

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from experiments import common
from experiments.least_squares import prototype, rivals
from experiments.least_squares.problems import PROBLEMS, Problem
from simplenn_jax.base.machine import processor
from simplenn_jax.cli.output import say_table
from simplenn_jax.store.figures import new_figure, save_figure

Curve = list[tuple[float, float]]  # Seconds, and the relative error.
RIVALS = {"plain": prototype.stepping, "optimistix": rivals.optimistix, "lbfgs": rivals.lbfgs}
TITLES = {
    "ours": "least_squares",
    "plain": "plain Levenberg-Marquardt",
    "optimistix": "Optimistix",
    "lbfgs": "L-BFGS",
    "adam": "Adam, tuned",
}
RATES, POINTS = (0.003, 0.01, 0.03), 60


def curve_of(problem: Problem, run: Iterator[tuple[float, Any]]) -> Curve:
    curve = [(0.0, problem.error(problem.params))]
    for seconds, params in run:
        if seconds > curve[-1][0] + problem.seconds / POINTS or seconds >= problem.seconds:
            curve.append((seconds, problem.error(params)))
    return curve


def ours(problem: Problem) -> Curve:
    fit = snn.least_squares(
        problem.terms, problem.params, time_max=problem.seconds, metrics=lambda p: {"error": problem.error(p)}
    )
    print(f"  {fit.status} after {len(fit.history)} steps; compiled in {fit.compile_seconds:.1f} s")
    return [
        (0.0, problem.error(problem.params)),
        *((record["seconds"], record["error"]) for record in fit.history),
    ]


def adam(problem: Problem, rate: float) -> Curve:
    return curve_of(problem, rivals.timed(rivals.adam(problem.terms, problem.params, rate), problem.seconds))


def raced(name: str, entrant: str, seed: int, out: Path) -> Curve:
    """Adam's rate is the one that ends best on the first seed, in trials of the full length."""
    problem = PROBLEMS[name](seed)

    def kept(label: str, seed: int, run: Any) -> Curve:
        return common.remembered(out / f"{name}-{label}-{seed}.json", run)

    if entrant == "adam":
        trials = {
            rate: kept(f"adam{rate}", 0, functools.partial(adam, PROBLEMS[name](0), rate)) for rate in RATES
        }
        rate = min(trials, key=lambda rate: trials[rate][-1][1])
        return kept(f"adam{rate}", seed, lambda: adam(problem, rate))
    if entrant == "ours":
        return kept(entrant, seed, lambda: ours(problem))
    return kept(
        entrant,
        seed,
        lambda: curve_of(
            problem, rivals.timed(RIVALS[entrant](problem.terms, problem.params), problem.seconds)
        ),
    )


def reached(curve: Curve, error: float) -> float:
    return next((seconds for seconds, found in curve if found <= error), np.inf)


def row(name: str, entrant: str, curves: dict[str, list[Curve]]) -> list[str]:
    errors = [curve[-1][1] for curve in curves[entrant]]
    best = [min(error for _, error in curve) for curve in curves[entrant]]
    times = [reached(*pair) for pair in zip(curves["ours"], best, strict=False)]
    return [
        f"{name}, {TITLES[entrant]}",
        " ".join(f"{error:.1e}" for error in errors),
        " ".join(f"{seconds:.1f}" for seconds in times),
    ]


def draw(results: dict[str, dict[str, list[Curve]]], path: Path) -> None:
    figure, panels = new_figure(1, len(results), width=3.2, height=3.3)
    for axis, (name, curves) in zip(panels[0], results.items(), strict=True):
        for number, (entrant, seeds) in enumerate(curves.items()):
            for seed, curve in enumerate(seeds):
                axis.semilogy(
                    *zip(*curve, strict=True),
                    f"C{number}",
                    linewidth=1,
                    label=None if seed else TITLES[entrant],
                )
        axis.set(title=name, xlabel="seconds")
    panels[0, 0].set(ylabel="relative error")
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    save_figure(figure, path)


def main() -> None:
    options = common.parser("least_squares.race", __doc__)
    options.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    options.add_argument("--seeds", type=int, default=3)
    options.add_argument("--once", nargs="*", choices=TITLES, default=[], help="These take one seed.")
    args, results = options.parse_args(), {}
    print(processor().name, flush=True)
    for name in args.problems:
        curves = results[name] = {entrant: [] for entrant in TITLES}
        for seed in range(args.seeds):
            for entrant in (entrant for entrant in TITLES if not seed or entrant not in args.once):
                curves[entrant].append(raced(name, entrant, seed, args.out))
        say_table(
            ("", "last error by seed", "our seconds to its best"),
            [row(name, each, curves) for each in TITLES],
        )
    draw(results, args.out / "race.png")


if __name__ == "__main__":
    main()
