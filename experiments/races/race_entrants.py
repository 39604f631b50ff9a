"""Running one solver against the clock, and tuning the first-order ones."""

import dataclasses
import math
from typing import Any

import numpy as np

import simplenn_jax as snn
from experiments import common
from simplenn_jax.base.compiling import call
from simplenn_jax.data.labels import class_indices, classes_of
from simplenn_jax.data.preprocessing import learn
from simplenn_jax.objective.api import requested_execution
from simplenn_jax.objective.examples import distribute
from simplenn_jax.objective.execution import replicate
from simplenn_jax.objective.values import score, value
from simplenn_jax.store.networks import network_of
from simplenn_jax.trained.outputs import scaling_of
from simplenn_jax.trained.start import run_key, seeded_params
from simplenn_jax.training.logbook import Snapshot
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.watchers import Watcher, follow

RATES = {"adam": (3e-4, 6e-4, 1e-3, 2e-3, 4e-3), "sgd": (0.002, 0.005, 0.01, 0.02, 0.04)}
BATCHES = (64, 128)
# Beyond this many images, f is measured only at every sixth point of a curve and at its end.
_CHEAP_F = 10_000


def _accuracy(objective: snn.Objective, params: Any, data: Any) -> Any:
    decisions, targets, counted = score(objective, params, data, lambda z: z.argmax(1)).rows
    return ((decisions.astype(targets.dtype) == targets) & counted).mean(where=counted)


class Track(Watcher):
    """One problem on the devices, and the curve of the solver now running on it."""

    def __init__(self, data: snn.Dataset, held_out: snn.Dataset, net: str) -> None:
        classes, self._raw = classes_of(data.labels), data
        self.net, self._preprocessing = network_of(net, data.dim, len(classes)), learn(data.images)
        self._objective, self._y = (
            snn.Objective(self.net, C=0.01),
            class_indices(data.labels, classes, "training"),
        )
        execution, self._scaling = (
            requested_execution(self._objective),
            scaling_of(self._preprocessing, np.float32),
        )
        self._mesh, self._data = (
            execution.mesh,
            distribute(execution, data.images, self._y, scaling=self._scaling),
        )
        self._held = distribute(
            execution, held_out.images, class_indices(held_out.labels, classes, "test"), scaling=self._scaling
        )
        self._curve: list[dict[str, Any]] = []
        self._gap = self._goal = math.inf

    def _measure(self, seconds: float, params: Any, f: Any = None, last: bool = False) -> None:
        if not last and seconds < self._gap * (len(self._curve) + 1):
            return
        with_f = self._gap < math.inf and (last or len(self._y) <= _CHEAP_F or len(self._curve) % 6 == 1)
        f = call(value, self._objective, params, self._data) if with_f and f is None else f
        self._curve.append(
            {
                "seconds": seconds,
                "f": None if f is None else float(f),
                "accuracy": float(call(_accuracy, self._objective, params, self._held)),
            }
        )

    def seen(self, loop: Loop, now: Snapshot) -> snn.Status | None:
        if now.steps:
            self._measure(now.logbook.seconds, loop.solver.result(now.state), getattr(now.state, "f", None))
        return snn.Status.STOPPED if self._curve and self._curve[-1]["accuracy"] >= self._goal else None

    def run(
        self,
        solver: Any,
        seed: int,
        gap: float = math.inf,
        goal: float = math.inf,
        *,
        limit: int = 10**6,
        seconds: float | None = None,
        steps: int | None = None,
    ) -> dict[str, Any]:
        """A point about every `gap` seconds, and one at the end, which may come at the accuracy `goal`."""
        self._curve, self._gap, self._goal = [], gap, goal
        start = seeded_params(seed, self.net, np.float32), run_key(seed)
        limits = {"steps": limit, "time_max": seconds, "step_max": steps}
        loop = common.loop_for(
            self._objective, solver, start, (self._raw.images, self._y), self._scaling, **limits
        )
        last = follow(loop, loop.snapshots(loop.begun()), [self])
        self._measure(last.logbook.seconds, solver.result(last.state), last=True)
        return {
            "curve": self._curve,
            "status": str(last.status),
            "epochs": solver.position(last.state, len(self._y)),
        }

    def run_kfac(self, seed: int, seconds: float, gap: float) -> dict[str, Any]:
        from experiments.races import kfac_peer

        self._curve, self._gap = [], gap
        x = self._raw.images / np.float32(self._preprocessing.scale) - self._preprocessing.mean.astype(
            np.float32
        )

        def watch(now: float, params: Any) -> bool:
            self._measure(now, replicate(self._mesh, params), last=now >= seconds)
            return now >= seconds

        kfac_peer.run(
            self.net, seeded_params(seed, self.net, np.float32), x, self._y, self._objective.C, seed, watch
        )
        return {"curve": self._curve, "status": "time_limit"}

    def run_cosine(
        self, name: str, setting: dict[str, Any], seed: int, seconds: float, gap: float = math.inf
    ) -> dict[str, Any]:
        """The cosine ends when the time does, going by the setting's measured `speed` in epochs a second."""
        solver = first_order(name, setting["lr"], setting["batch"])
        solver = dataclasses.replace(solver, cosine_epochs=setting["speed"] * seconds)
        steps = math.ceil(solver.cosine_epochs * math.ceil(len(self._y) / setting["batch"]))
        return self.run(solver, seed, gap, steps=steps)


def first_order(name: str, lr: float, batch: int) -> Any:
    return snn.Adam(lr, batch_size=batch) if name == "adam" else snn.SGD(lr, 0.9, batch_size=batch)


def speed_of(run: dict[str, Any]) -> float:
    return run["epochs"] / run["curve"][-1]["seconds"]
