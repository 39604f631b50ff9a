"""`simplenn auto` against a modern PyTorch recipe: test accuracy, the wall clock and the peak memory.

The two take turns. Every run is kept under --out, so the same command goes on where it stopped.
"""

import argparse
import functools
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from experiments import common
from simplenn_jax.base.machine import processor
from simplenn_jax.cli.output import say_table

Runs = dict[tuple[str, float], list[dict[str, Any]]]


def as_npz(spec: str, folder: Path) -> Path:
    """Both read this one file, which has Keras' keys, and numbers for the classes."""
    if not (path := folder / "data.npz").exists():
        data = common.load(spec)
        folder.mkdir(parents=True, exist_ok=True)
        parts, classes = {"train": data, "test": data.test}, np.unique(data.labels)
        np.savez(
            path,
            **{f"x_{name}": part.images for name, part in parts.items()},
            **{f"y_{name}": classes.searchsorted(part.labels) for name, part in parts.items()},
        )
    return path


def run_recipe(data: Path, seconds: float, seed: int) -> dict[str, Any]:
    done = common.measured(Path(__file__).with_name("torch_recipe.py"), data, seconds, seed)
    if done.status:
        raise RuntimeError(f"the recipe failed; it needs the extra `bench`: {done.lines[-3:]}")
    wall, line = done.lines[-1]
    return json.loads(line) | {"wall": wall, "peak_bytes": done.peak_bytes}


def run_auto(data: Path, seconds: float, seed: int, cache: Path, flags: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        arguments = "auto", data, "--time_max", seconds, "--seed", seed, "--out", out, *flags
        done = common.simplenn(*arguments, env={"SIMPLENN_CACHE": str(cache)})
        config, result = (json.loads(Path(out, f"{name}.json").read_bytes()) for name in ("config", "result"))
    return result | {"wall": done.lines[-1][0], "peak_bytes": done.peak_bytes, "config": config}


def race(spec: str, args: argparse.Namespace, flags: list[str]) -> Runs:
    folder, runs = args.out / Path(spec).name, {}
    data = as_npz(spec, folder)
    for seed in range(args.seeds):
        for name, seconds in [
            *(("auto", s) for s in args.seconds),
            *(("recipe", s) for s in args.recipe_seconds),
        ]:
            # Each budget has a cache of its own, so its first seed compiles and the others do not.
            ours = functools.partial(run_auto, cache=folder / f"cache-{seconds:g}", flags=flags)
            run = functools.partial(ours if name == "auto" else run_recipe, data, seconds, seed)
            found = common.remembered(folder / f"{name}-{seconds:g}-{seed}.json", run)
            runs.setdefault((name, seconds), []).append(found)
    return runs


def show(runs: Runs) -> None:
    rows = []
    for (name, budget), seeds in runs.items():

        def each(key: str, form: str, scale: float = 1, seeds: list[dict[str, Any]] = seeds) -> str:
            return ", ".join(format(scale * run[key], form) for run in seeds if key in run)

        mean = statistics.fmean(run["test_accuracy"] for run in seeds)
        times = [each(key, ".0f") for key in ("seconds", "compile_seconds", "wall")]
        accuracy = f"{100 * mean:.2f} ({each('test_accuracy', '.2f', 100)})"
        rows.append((name, f"{budget:g}", accuracy, *times, each("peak_bytes", ".0f", 2**-20)))
    say_table(("entrant", "budget", "test accuracy %", "training s", "compile s", "wall s", "peak MB"), rows)


def draw(races: dict[str, Runs], path: Path) -> None:
    from simplenn_jax.store.figures import new_figure, save_figure

    figure, panels = new_figure(1, len(races), width=4.4, height=3.2)
    for (title, runs), panel in zip(races.items(), panels[0], strict=True):
        for colour, (name, label) in enumerate({"auto": "simplenn auto", "recipe": "PyTorch recipe"}.items()):
            budgets = sorted(seconds for entrant, seconds in runs if entrant == name)
            found = [[100 * run["test_accuracy"] for run in runs[name, seconds]] for seconds in budgets]
            panel.plot(budgets, list(map(np.mean, found)), "o-", color=f"C{colour}", label=label)
            panel.plot(np.repeat(budgets, list(map(len, found))), sum(found, []), "_", color=f"C{colour}")
        panel.set(title=title, xlabel="budget (s)", ylabel="test accuracy (%)", xlim=0)
        panel.legend(loc="lower right")
    save_figure(figure, path)


def main() -> None:
    options = common.parser("races.recipe", f"{__doc__} Other flags go to `simplenn auto`.")
    options.add_argument("data", nargs="+", help="each DATA or DATA@COUNT, with a test part")
    options.add_argument("--seconds", type=float, nargs="+", default=[30, 90], help="auto's budgets")
    options.add_argument("--recipe_seconds", type=float, nargs="*", default=[60, 180])
    options.add_argument("--seeds", type=int, default=3)
    args, flags = options.parse_known_args()
    races = {}
    for spec in args.data:
        print(f"\n{Path(spec).stem}, on {processor().name}", flush=True)
        races[Path(spec).stem] = race(spec, args, flags)
        show(races[Path(spec).stem])
    draw(races, args.out / "recipe.png")


if __name__ == "__main__":
    main()
