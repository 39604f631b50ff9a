"""What the product costs besides training: start-up, growth with the data, checkpoints, profiles, sweeps."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import simplenn_jax as snn

snn.configure()

import numpy as np
import psutil

from experiments import common
from experiments.studies import segmentation
from simplenn_jax.base import compiling
from simplenn_jax.cli.output import say_table

# What was measured, its value, and the target that it should stay under.
Rows = Iterator[tuple[str, float, float]]


def start(folder: Path) -> Rows:
    yield "--help (s)", min(common.simplenn("--help").lines[-1][0] for _ in range(5)), 0.5

    def first_iteration(name: str) -> float:
        done = common.simplenn(
            "train", "--iter_max", 0, "--out", folder / name, env={"SIMPLENN_CACHE": str(folder)}
        )
        return next(seconds for seconds, line in done.lines if line.startswith("compiled"))

    yield "to the first iteration, cold (s)", first_iteration("cold"), 30
    yield "to the first iteration, warm (s)", min(first_iteration(f"warm{i}") for i in range(2)), 6


def growth(folder: Path) -> Rows:
    """Ten times the images, with the default subsample and five CG steps per iteration."""
    seconds = []
    for count in (6000, 60_000):
        data = snn.Dataset(*common.sample_images(count, (28, 28, 1)))
        seconds.append(snn.train(data, solver=snn.NewtonCG(xi=0, CGmax=5), steps=1).result["seconds"])
    yield "training time, 60,000 over 6,000 images", seconds[1] / seconds[0], 10


def low_memory(folder: Path) -> Rows:
    """Two iterations of 20 CG steps each, in alternating rounds."""
    data, solver = snn.load_dataset(), snn.NewtonCG(xi=0, CGmax=20)

    def seconds(low: bool) -> float:
        return snn.train(data, solver=solver, steps=2, low_memory=low).result["seconds"]

    yield (
        "training time with --low_memory over without",
        np.median([seconds(True) / seconds(False) for _ in range(3)]),
        1.2,
    )


def loading(folder: Path) -> Rows:
    script = "import sys, time, simplenn_jax as s; load = s.load_dataset; t = time.time()"
    script += "; load(sys.argv[1]); print(time.time() - t)"
    runs = []
    for count in (60_000, 600_000):
        np.savez(folder / "data.npz", *common.sample_images(count, (28, 28, 1)))
        runs.append(
            min(
                (common.measured("-c", script, folder / "data.npz") for _ in range(3)),
                key=lambda r: float(r.lines[-1][1]),
            )
        )
    yield (
        "loading time, 600,000 over 60,000 images",
        float(runs[1].lines[-1][1]) / float(runs[0].lines[-1][1]),
        10,
    )
    yield "loading memory, likewise", runs[1].peak_bytes / runs[0].peak_bytes, 10


def checkpoints(folder: Path) -> Rows:
    def wall(solver: str, out: Path | None) -> tuple[float, float]:
        """The seconds from the first record to the last, on the wall's clock and on that of training."""
        times = []

        def note(record: dict) -> None:
            times.append((time.perf_counter(), record["seconds"]))

        snn.train(snn.load_dataset(), solver=solver, steps=6, out=out, callback=note)
        return tuple(np.subtract(times[-1], times[0]))

    for solver in ("newton", "fast-newton"):
        (kept, training), (unkept, other) = wall(solver, folder / solver), wall(solver, None)
        yield f"checkpoints, {solver} (% of training)", 100 * (kept - training - unkept + other) / training, 3


def profile(folder: Path) -> Rows:
    def seconds(run: Callable[..., Any]) -> tuple[Any, float]:
        """The result, and the wall's seconds without compiling."""
        began = compiling.working_seconds()
        return run(snn.load_dataset(), steps=3), compiling.working_seconds() - began

    ratios = []
    for _ in range(3):
        (measured, with_it), (model, without) = seconds(snn.profile), seconds(snn.train)
        ratios.append((measured.summary["seconds"] / model.result["seconds"], with_it / without))
    training, wall = np.median(ratios, axis=0)
    yield "training time with a profile over without", training, 1.5
    yield "the same, with collecting and reading the traces", wall, 1.5
    summary = measured.summary
    yield (
        "unattributed (% of the run)",
        100 * summary["functions"][-1]["self_seconds"] / summary["seconds"],
        10,
    )


def sweep(folder: Path) -> Rows:
    spec = {"seeds": 3, "train": {"iter_max": 6, "val": 0.1}, "grid": {"C": [0.01, 0.1, 1, 10]}}
    first = {**spec, "grid": {"C": [0.01]}}
    began, process = time.perf_counter(), psutil.Process()
    snn.sweep(first, folder / "sweep")
    early, compiled = process.memory_info().rss, compiling._compile.cache_info().misses
    snn.sweep(spec, folder / "sweep")
    wall = time.perf_counter() - began
    results = [json.loads(file.read_text()) for file in sorted(folder.glob("sweep/*/result.json"))]
    training, compilation = (sum(r[name] for r in results) for name in ("seconds", "compile_seconds"))
    yield f"a sweep of {len(results)} trials over their {training:.0f} s of training", wall / training, 1.2
    yield "the same, less its compilation", (wall - compilation) / training, 1.2
    yield "programs compiled after its third trial", compiling._compile.cache_info().misses - compiled, 1
    yield "its memory after 12 trials over after 3", process.memory_info().rss / early, 1.1


def function_sweep(folder: Path) -> Rows:
    """Twelve trials of the U-Net, after the one that compiles."""
    ends = []

    def trial(seed: int, out: str) -> Any:
        fit = segmentation.trial(seed, out, "newton", GNsize=32)
        held, programs = psutil.Process().memory_info().rss, compiling._compile.cache_info().misses
        ends.append((time.perf_counter(), held, programs, fit.seconds))
        return fit

    snn.sweep({"seeds": 13, "rank_by": "iou", "best": "max"}, folder / "sweep", function=trial)
    clock, memory, programs, seconds = zip(*ends, strict=True)
    wall, training = clock[-1] - clock[0], sum(seconds[1:])
    yield f"12 trials of a function over their {training:.0f} s of training", wall / training, 1.2
    yield "programs of ours that they compiled", programs[-1] - programs[0], 1
    yield "their memory after 12 trials over after 3", memory[-1] / memory[3], 1.1


def main() -> None:
    questions = {
        question.__name__: question
        for question in (start, growth, low_memory, loading, checkpoints, profile, sweep, function_sweep)
    }
    options = common.parser("costs.overheads", __doc__)
    options.add_argument("--only", nargs="+", choices=questions, default=questions)
    args, rows = options.parse_args(), []
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            rows += questions[name](Path(folder))
    say_table(
        ("cost", "measured", "target"), [(name, f"{value:.2f}", target) for name, value, target in rows]
    )
    common.bar_figure(
        args.out / "costs.png",
        [r[0] for r in rows],
        [r[1] / r[2] for r in rows],
        "measured over target",
        mark=1,
    )


if __name__ == "__main__":
    main()
