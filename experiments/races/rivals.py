"""Untuned fast-newton against tuned Muon, schedule-free AdamW, SOAP and kfac-jax, on one Swift preset.

All share the network, the kernels, the loss and the flips. Each rival's trials are as long as the race.
In the race they take turns of about a second, so that a change in the machine's speed meets them all.
Every run is kept under --out, so the same command goes on where it stopped.
"""

import argparse
import functools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import simplenn_jax as snn

if __name__ == "__main__":
    snn.configure()

import jax
import jax.numpy as jnp
import optax

from experiments import common
from experiments.races.soap import scale_by_soap
from simplenn_jax.base.machine import processor
from simplenn_jax.cli.output import say_table

SHARED = {
    "loss": "cross-entropy",
    "smoothing": 0.1,
    "C": 1,
    "channel_mean": True,
    "flip": True,
    "f_sample": 512,
}
# The first rate of each search, which goes on in factors of 2 while the best trial is at an end.
RATES = {"muon": 0.4, "schedule-free": 0.08, "soap": 0.02, "kfac-jax": 0.04}
MOST_TRIALS, PROBE_STEPS, TURNS = 6, 90, 30
Result = dict[str, Any]


def transformation(name: str, rate: Any, steps: Any) -> optax.GradientTransformation:
    """Rates fall linearly to 0 after a short warm-up. Muon's other settings are the PyTorch recipe's."""
    warm = 0 if name == "muon" else 0.05

    def share(t: Any) -> Any:
        return jnp.minimum((t + 1) / (warm * steps + 1), 1 if name == "schedule-free" else 1 - t / steps)

    def is_hidden(weight: Any) -> bool:
        return weight.ndim == 4

    if name == "schedule-free":
        return optax.contrib.schedule_free(
            optax.adamw(lambda t: rate * share(t), b1=0), lambda t: rate * share(t)
        )
    if name == "muon":
        axes = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
        matrices = optax.contrib.scale_by_muon(
            ns_steps=3, beta=0.7, weight_dimension_numbers=functools.partial(jax.tree.map, lambda _: axes)
        )
    else:
        matrices = scale_by_soap()
    parts = {
        True: optax.chain(matrices, optax.scale_by_learning_rate(lambda t: rate * share(t))),
        False: optax.adam(lambda t: 6e-3 * share(t)),
    }
    return optax.partition(parts, functools.partial(jax.tree.map, is_hidden))


class Entry(NamedTuple):
    name: str
    rate: float
    steps: int  # A schedule needs its end, so a time becomes a number of steps.


def training(entry: Entry, parts: Any, net: str, seed: int) -> Iterator[Result | None]:
    """Pauses after each of its turns, and last gives the result."""
    name, rate, steps = entry
    ends = [max(1, steps * turn // TURNS) for turn in range(1, TURNS + 1)]
    if name == "kfac-jax":
        from experiments.races import kfac_peer

        yield from kfac_peer.scheduled(*parts, net, SHARED, rate, ends, seed)
        return
    if name == "fast-newton":
        solver = snn.FastNewton(horizon=steps)
    else:
        # As part of the state, the two numbers leave the compiled step as it is.
        solver = snn.Optax(optax.inject_hyperparams(transformation, ["name"])(name, rate, float(steps)))
    problem, now = common.problem_for(parts[0], net, solver, **SHARED, seed=seed, steps=10**6), None
    for end in ends:
        now = common.until(problem.loop, end, now)
        yield None
    logbook = problem.loop.closed(now).logbook
    yield {
        "accuracy": problem.trained(logbook.best).accuracy(parts[1]),
        "seconds": logbook.seconds,
        "steps": now.steps,
    }


class Race:
    def __init__(self, args: argparse.Namespace) -> None:
        data, self.net, self.seconds = common.load(args.data), args.net, args.seconds
        self.folder = args.out / f"{Path(args.data).stem}-{args.net}-{args.seconds:g}s"
        self.parts = {"tuning": data.split(0.1), "race": (data, data.test)}

    def in_turns(self, entries: list[Entry], stage: str, seed: int) -> list[Result]:
        runs = [training(entry, self.parts[stage], self.net, seed) for entry in entries]
        return list(list(zip(*runs, strict=True))[-1])

    def round(self, title: str, entries: list[Entry], seed: int) -> list[Result]:
        file = self.folder / f"{title}-{'-'.join(entry.name for entry in entries)}.json"
        return common.remembered(file, lambda: self.in_turns(entries, "race", seed))

    def tuned_rate(self, name: str, steps: int) -> float:
        trials: dict[float, float] = {}
        wanted = [RATES[name]]
        while wanted and len(trials) < MOST_TRIALS:
            entry = Entry(name, wanted[0], steps)
            trials[entry.rate] = common.remembered(
                self.folder / f"{name}-tuning-{entry.rate:g}-{self.seconds:.3g}-0.json",
                lambda entry=entry: self.in_turns([entry], "tuning", 0)[0],
            )["accuracy"]
            best = max(trials, key=trials.__getitem__)
            wanted = [rate for rate in (2 * best, best / 2) if rate not in trials]
        print(f"{name}: validation accuracy by rate {dict(sorted(trials.items()))}", flush=True)
        return best


def steps_within(seconds: float, earlier: Result) -> int:
    return max(1, round(seconds * earlier["steps"] / earlier["seconds"]))


def main() -> None:
    options = common.parser("races.rivals", __doc__)
    options.add_argument("data", nargs="?", default="sample", help="DATA or DATA@COUNT, with a test part")
    options.add_argument("--net", default="Swift2")
    options.add_argument("--rivals", nargs="*", choices=RATES, default=list(RATES))
    options.add_argument("--seconds", type=float, default=60)
    options.add_argument("--seeds", type=int, default=3)
    args = options.parse_args()
    race, names = Race(args), ["fast-newton", *args.rivals]
    last = race.round("probe", [Entry(name, RATES.get(name, 0), PROBE_STEPS) for name in names], 0)
    rates = {
        name: race.tuned_rate(name, steps_within(args.seconds, probe))
        for name, probe in zip(args.rivals, last[1:], strict=True)
    }
    # fast-newton also enters with two thirds of the time.
    names, last, budgets = (
        [names[0], *names],
        [last[0], *last],
        [args.seconds / 1.5, *[args.seconds] * len(names)],
    )
    rounds, rows = [], []
    for seed in range(args.seeds):
        entries = [
            Entry(name, rates.get(name, 0), steps_within(seconds, earlier))
            for name, seconds, earlier in zip(names, budgets, last, strict=True)
        ]
        rounds.append(last := race.round(f"seed-{seed}", entries, seed))
    for name, runs in zip(names, zip(*rounds, strict=True), strict=True):
        seconds, steps, mean = (
            statistics.fmean(run[k] for run in runs) for k in ("seconds", "steps", "accuracy")
        )
        each = ", ".join(f"{100 * run['accuracy']:.1f}" for run in runs)
        rows.append(
            (name, f"{rates.get(name, '')}", f"{seconds:.1f}", f"{steps:.0f}", f"{100 * mean:.2f} ({each})")
        )
    print(f"{args.net} on {processor().name}")
    say_table(("solver", "rate", "seconds", "steps", "test accuracy %"), rows)


if __name__ == "__main__":
    main()
