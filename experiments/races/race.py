"""Test accuracy and f against training time: newton, fast-newton, tuned SGD and Adam, and kfac-jax.

Every run is kept under --out, so the same command goes on where it stopped.
"""

import argparse
import functools
import itertools
import statistics
from pathlib import Path
from typing import Any

import simplenn_jax as snn

if __name__ == "__main__":
    snn.configure()

from experiments import common
from experiments.races.race_entrants import BATCHES, RATES, Track, first_order, speed_of
from simplenn_jax.cli.output import say_table
from simplenn_jax.store.figures import new_figure, save_figure

SOLVERS = ("fast-newton", "newton", "adam", "sgd", "kfac-jax")
Runs = dict[str, list[dict[str, Any]]]


def tune(name: str, data: snn.Dataset, args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    """The rate and batch size that do best on a tenth held out of the training data."""
    track, seconds, trials = (
        functools.cache(lambda: Track(*data.split(0.1), args.net)),
        args.tune_seconds or args.seconds,
        [],
    )

    def probe(batch: int) -> float:
        return speed_of(track().run(first_order(name, 1e-4, batch), 0, seconds=min(seconds, 2)))

    for batch, lr in itertools.product(BATCHES, RATES[name]):
        speed = common.remembered(folder / f"speed-{name}-{batch}.json", functools.partial(probe, batch))
        setting = {"lr": lr, "batch": batch, "speed": speed}
        run = common.remembered(
            folder / f"tune-{name}-{batch}-{lr}.json",
            lambda s=setting: track().run_cosine(name, s, 0, seconds),
        )
        trials.append(setting | run["curve"][-1] | {"speed": speed_of(run)})
    best = max(trials, key=lambda trial: trial["accuracy"])
    # The final runs have ten ninths of the images.
    speed = 0.9 * statistics.median(trial["speed"] for trial in trials if trial["batch"] == best["batch"])
    cost = sum(trial["seconds"] for trial in trials)
    print(f"{name}: rate {best['lr']}, batch {best['batch']}; tuning took {cost:.0f} s", flush=True)
    return best | {"speed": speed}


def race(spec: str, args: argparse.Namespace, folder: Path) -> Runs:
    data, gap, runs = common.load(spec), args.seconds / 20, {}
    track = functools.cache(lambda: Track(data, data.test, args.net))

    def enter(name: str, seed: int, setting: Any) -> dict[str, Any]:
        if name in RATES:
            return track().run_cosine(name, setting, seed, args.seconds, gap)
        if name == "newton":
            return track().run(snn.NewtonCG(), seed, gap, args.newton_goal, limit=args.newton_iterations)
        if name == "kfac-jax":
            return track().run_kfac(seed, args.seconds, gap)
        return track().run(snn.FastNewton(), seed, gap, seconds=args.fast_seconds or args.seconds)

    for name in args.solvers:
        seeds = min(args.seeds, args.rival_seeds or args.seeds) if name != "fast-newton" else args.seeds
        setting = tune(name, data, args, folder) if name in RATES else None
        runs[name] = [
            common.remembered(folder / f"{name}-{s}.json", functools.partial(enter, name, s, setting))
            for s in range(seeds)
        ]
    return runs


def time_to(run: dict[str, Any], accuracy: float, f: float | None = None) -> float:
    """When a run first had this accuracy, and this f."""
    good = (
        p
        for p in run["curve"]
        if p["accuracy"] >= accuracy - 1e-6 and (f is None or (p["f"] or float("inf")) <= f)
    )
    return next((point["seconds"] for point in good), float("inf"))


def show(runs: Runs) -> None:
    def cell(values: list[float], digits: int) -> str:
        spread = f" +- {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
        return f"{statistics.fmean(values):.{digits}f}{spread}"

    rows = []
    for name, seeds in runs.items():
        ends, best = (
            [run["curve"][-1] for run in seeds],
            [max(p["accuracy"] for p in run["curve"]) for run in seeds],
        )
        # Newton's mark is its last f and accuracy, less 0.3 points; the others' is their best accuracy.
        marks = (
            [(end["accuracy"] - 0.003, end["f"]) for end in ends]
            if name == "newton"
            else [(b,) for b in best]
        )
        times = [
            time_to(run, *mark) for run, mark in zip(runs.get("fast-newton", []), itertools.cycle(marks))
        ]
        verdict = (
            ""
            if name == "fast-newton"
            else ", ".join("not reached" if t == float("inf") else f"{t:.0f} s" for t in times)
        )
        figures = (
            cell([e["seconds"] for e in ends], 0),
            cell([100 * b for b in best], 2),
            cell([e["f"] for e in ends], 4),
        )
        rows.append((name, *figures, verdict))
    say_table(("solver", "seconds", "best accuracy %", "last f", "fast-newton gets there in"), rows)


def draw(races: dict[str, Runs], path: Path) -> None:
    figure, panels = new_figure(2, len(races), width=4.4, height=2.9)
    for (title, runs), (top, bottom) in zip(races.items(), panels.T, strict=True):
        for name, seeds in runs.items():
            for seed, run in enumerate(seeds):
                style = {
                    "color": f"C{SOLVERS.index(name)}",
                    "label": None if seed else name,
                    "linewidth": 1.3,
                }
                top.plot(
                    *zip(*[(p["seconds"], 100 * p["accuracy"]) for p in run["curve"]], strict=True), **style
                )
                bottom.plot(
                    *zip(*[(p["seconds"], p["f"]) for p in run["curve"] if p["f"]], strict=True), **style
                )
        points = [p for seeds in runs.values() for run in seeds for p in run["curve"]]
        best, least = 100 * max(p["accuracy"] for p in points), min(p["f"] for p in points if p["f"])
        span = min(12, max(1.5, 0.6 * (100 - best)))
        top.set(title=title, ylabel="test accuracy (%)", xscale="log", ylim=(best - span, best + span / 12))
        bottom.set(
            xlabel="training time (s)",
            ylabel="objective f",
            xscale="log",
            ylim=(0.95 * least, 2 * least),
            xlim=top.get_xlim(),
        )
        bottom.legend(fontsize="small")
    save_figure(figure, path)


def main(arguments: list[str] | None = None) -> None:
    options = common.parser("races.race", __doc__)
    options.add_argument(
        "data", nargs="*", default=["sample"], help="each DATA or DATA@COUNT, with a test part"
    )
    options.add_argument("--net", default="CNN_4layers")
    options.add_argument("--solvers", nargs="+", choices=SOLVERS, default=SOLVERS)
    options.add_argument("--seconds", type=float, default=200, help="for each run, except newton's")
    options.add_argument("--tune_seconds", type=float, help="for each tuning trial; by default --seconds")
    options.add_argument("--newton_iterations", type=int, default=30)
    options.add_argument(
        "--newton_goal", type=float, default=1.1, help="or until this test accuracy, from 0 to 1"
    )
    options.add_argument("--fast_seconds", type=float, help="for fast-newton; by default --seconds")
    options.add_argument("--seeds", type=int, default=3)
    options.add_argument("--rival_seeds", type=int, help="fewer seeds for the other solvers")
    options.add_argument("--quick", action="store_true", help="one seed, tiny budgets and no kfac-jax")
    args = options.parse_args(arguments)
    if args.quick:
        args.seeds, args.seconds, args.tune_seconds, args.newton_iterations = 1, 0.3, 0.02, 2
        args.solvers = [name for name in args.solvers if name != "kfac-jax"]
    races = {}
    for spec in args.data:
        title = Path(spec).name
        print(f"\n{title}", flush=True)
        races[title] = race(spec, args, args.out / f"{title}-{Path(args.net).stem}-{args.seconds:g}s")
        show(races[title])
    draw(races, args.out / "race.png")


if __name__ == "__main__":
    main()
