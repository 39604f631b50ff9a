"""Untuned fast-newton against tuned Muon, schedule-free AdamW, SOAP and kfac-jax, on one Swift preset.

All share the network, the kernels, the loss and the flips. Each rival's trials are as long as the race.
Every run is kept under --out, so the same command goes on where it stopped.
"""

import argparse
import functools
import statistics
from pathlib import Path
from typing import Any

import simplenn_jax as snn

if __name__ == "__main__":
    snn.configure()

import jax
import jax.numpy as jnp
import optax

from experiments import common
from experiments.soap import scale_by_soap
from simplenn_jax.base.machine import processor
from simplenn_jax.cli.output import say_table
from simplenn_jax.runs.job import make_job
from simplenn_jax.runs.run import Run
from simplenn_jax.training.settings import keyword_settings

SHARED = {
    "loss": "cross-entropy",
    "smoothing": 0.1,
    "C": 1,
    "channel_mean": True,
    "flip": True,
    "f_sample": 512,
}
# The first rate of each search, which goes on in factors of 2 while the best trial is at an end.
RATES = {"muon": 0.1, "schedule-free": 0.01, "soap": 0.01, "kfac-jax": 0.01}
MOST_TRIALS, PROBE_STEPS = 6, 60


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


def trained(name: str, parts: Any, net: str, rate: float, steps: int, seed: int) -> dict[str, Any]:
    if name == "fast-newton":
        solver = snn.FastNewton(horizon=steps)
    else:
        # As part of the state, the two numbers leave the compiled step as it is.
        solver = snn.Optax(optax.inject_hyperparams(transformation, ["name"])(name, rate, float(steps)))
    settings = keyword_settings(solver, SHARED | {"seed": seed, "steps": 10**6})
    result = Run(make_job(parts[0], net, settings, test=parts[1])).execute(last_step=steps).result
    return {"accuracy": result["test_accuracy"], "seconds": result["seconds"], "steps": result["steps"]}


class Entrant:
    def __init__(self, name: str, data: snn.Dataset, args: argparse.Namespace) -> None:
        self.name, self.net, self.seconds = name, args.net, args.seconds
        self.folder = args.out / f"{Path(args.data).stem}-{args.net}-{args.seconds:g}s"
        self.parts = {"tuning": data.split(0.1), "race": (data, data.test)}
        self.paces: list[float] = []

    def run(self, stage: str, rate: float, seed: int, seconds: float) -> dict[str, Any]:
        """A schedule needs its number of steps, which comes from the pace of the runs so far."""

        def train(steps: int) -> dict[str, Any]:
            return trained(self.name, self.parts[stage], self.net, rate, steps, seed)

        def timed() -> dict[str, Any]:
            if self.name == "kfac-jax":
                from experiments import kfac_peer

                return kfac_peer.run_scheduled(*self.parts[stage], self.net, SHARED, rate, seconds, seed)
            paces = self.paces[-3:] or [train(PROBE_STEPS)["seconds"] / PROBE_STEPS]
            return train(max(1, round(seconds / statistics.median(paces))))

        found = common.remembered(
            self.folder / f"{self.name}-{stage}-{rate:g}-{seconds:.3g}-{seed}.json", timed
        )
        self.paces.append(found["seconds"] / max(found["steps"], 1))
        return found

    def tuned_rate(self) -> float:
        trials: dict[float, float] = {}
        wanted = [RATES[self.name]]
        while wanted and len(trials) < MOST_TRIALS:
            trials[wanted[0]] = self.run("tuning", wanted[0], 0, self.seconds)["accuracy"]
            best = max(trials, key=trials.__getitem__)
            wanted = [rate for rate in (2 * best, best / 2) if rate not in trials]
        print(f"{self.name}: validation accuracy by rate {dict(sorted(trials.items()))}", flush=True)
        return best


def main() -> None:
    options = common.parser("rivals", __doc__)
    options.add_argument("data", nargs="?", default="sample", help="DATA or DATA@COUNT, with a test part")
    options.add_argument("--net", default="Swift2")
    options.add_argument("--rivals", nargs="*", choices=RATES, default=list(RATES))
    options.add_argument("--seconds", type=float, default=60)
    options.add_argument("--seeds", type=int, default=3)
    args = options.parse_args()
    data = common.load(args.data)
    ours, rivals = Entrant("fast-newton", data, args), [Entrant(name, data, args) for name in args.rivals]
    entries = [(ours, 0.0, args.seconds), (ours, 0.0, args.seconds / 1.5)]
    entries += [(rival, rival.tuned_rate(), args.seconds) for rival in rivals]
    rounds = [[who.run("race", rate, seed, s) for who, rate, s in entries] for seed in range(args.seeds)]
    rows = []
    for (who, rate, _), runs in zip(entries, zip(*rounds, strict=True), strict=True):
        seconds, steps, mean = (
            statistics.fmean(run[k] for run in runs) for k in ("seconds", "steps", "accuracy")
        )
        each = ", ".join(f"{100 * run['accuracy']:.1f}" for run in runs)
        rows.append(
            (who.name, f"{rate or ''}", f"{seconds:.1f}", f"{steps:.0f}", f"{100 * mean:.2f} ({each})")
        )
    print(f"{args.net} on {processor().name}")
    say_table(("solver", "rate", "seconds", "steps", "test accuracy %"), rows)


if __name__ == "__main__":
    main()
