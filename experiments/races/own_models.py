"""Users' own models: twins of CNN_4layers beside the `Network`, and Flax models against AdamW.

AdamW's rate is tuned through `snn.Optax`, on a tenth held out, with trials as long as the race. The plain
jitted optax loop takes that rate and three times the time. Runs are kept under --out.
"""

import functools
import statistics
import time
from pathlib import Path
from typing import Any

import simplenn_jax as snn

if __name__ == "__main__":
    snn.configure()

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments import common
from experiments.races import twins
from experiments.races.flax_models import MODELS
from simplenn_jax.base.machine import processor
from simplenn_jax.cli.output import say_table
from simplenn_jax.objective.objective import for_inputs

Arrays = tuple[np.ndarray, np.ndarray]
BATCH, FIRST_RATE = 128, 4e-3


def scaled(*parts: snn.Dataset) -> list[Arrays]:
    sample, classes = parts[0].images[:2000], np.unique(parts[0].labels)
    mean, deviation = np.float32(sample.mean()), np.float32(sample.std())
    return [((part.images - mean) / deviation, np.searchsorted(classes, part.labels)) for part in parts]


def accuracy(predict: Any, x: np.ndarray, y: np.ndarray) -> float:
    return float(
        np.mean(np.concatenate([predict(part).argmax(1) for part in np.array_split(x, len(x) // 100)]) == y)
    )


def race_twins(data: snn.Dataset, epochs: int) -> list[tuple[Any, ...]]:
    """The loops take turns, an epoch at a time."""
    training, test = scaled(data, data.test)
    net, key = snn.preset("CNN_4layers", data.dim, len(np.unique(data.labels))), jax.random.key(0)
    first = snn.init_params(key, net)
    models, loops = (
        {"Network": (net, first)} | {name: twins.twin(name, first) for name in twins.LIBRARIES},
        {},
    )
    for name, (model, params) in models.items():
        objective = for_inputs(snn.Objective(model), params, training[0])
        loops[name] = common.loop_for(
            objective, "fast-newton", (params, key), training, steps=epochs, f_sample=128
        )
    lasts = dict.fromkeys(loops)
    for epoch in range(1, epochs + 1):
        for name, loop in loops.items():
            lasts[name] = common.until(loop, epoch * -(-len(data) // BATCH), lasts[name])
    times = {
        name: np.diff([0, *(r["seconds"] for r in last.logbook.history)]) for name, last in lasts.items()
    }
    return [
        (
            name,
            f"{statistics.median(times[name]):.2f}",
            f"{statistics.median(times[name] / times['Network']):.2f}",
            f"{100 * accuracy(jax.jit(functools.partial(models[name][0], last.logbook.best)), *test):.1f}",
        )
        for name, last in lasts.items()
    ]


def adamw(rate: Any, steps: Any) -> optax.GradientTransformation:
    return optax.adamw(
        lambda t: rate * jnp.clip(jnp.minimum((t + 1) / (0.1 * steps), (1 - t / steps) / 0.9), 0, 1)
    )


def plain_loop(
    module: Any, variables: Any, training: Arrays, rate: float, seconds: float
) -> tuple[Any, dict[str, Any]]:
    """What the user has today. Its rate follows the clock, and its first step, which compiles, is free."""
    optimiser = optax.adamw(1.0)

    @jax.jit
    def step(variables: Any, memory: Any, x: Any, y: Any, rate: Any) -> tuple[Any, Any]:
        def loss(params: Any) -> tuple[jax.Array, Any]:
            z, state = module.apply(variables | {"params": params}, x, train=True, mutable=["batch_stats"])
            return optax.softmax_cross_entropy_with_integer_labels(z, y).mean(), state

        gradient, state = jax.grad(loss, has_aux=True)(variables["params"])
        updates, memory = optimiser.update(gradient, memory, variables["params"])
        return {"params": optax.tree.add_scale(variables["params"], rate, updates), **state}, memory

    memory, used, steps, (x, y) = optimiser.init(variables["params"]), 0.0, 0, training
    while used < seconds:
        if (place := steps % (len(y) // BATCH) * BATCH) == 0:
            order = np.random.default_rng(steps).permutation(len(y))
        rows, began = order[place : place + BATCH], time.perf_counter()
        now = rate * min(used / (0.1 * seconds), (1 - used / seconds) / 0.9)
        variables, memory = jax.block_until_ready(step(variables, memory, x[rows], y[rows], now))
        used, steps = used + (time.perf_counter() - began) * (steps > 0), steps + 1
    return variables, {"seconds": used, "steps": steps}


def race_model(name: str, data: snn.Dataset, seconds: float, folder: Path) -> list[tuple[Any, ...]]:
    training, validation, test = scaled(*data.split(0.1), data.test)
    module, key = MODELS[name](len(np.unique(data.labels))), jax.random.key(0)
    variables = jax.jit(functools.partial(module.init, train=False))(key, training[0][:1])
    model, params = snn.wrap(module, variables, "train")
    objective = for_inputs(snn.Objective(model, "cross-entropy", C=1), params, training[0])
    predict, paces = jax.jit(functools.partial(module.apply, train=False)), []

    def through_us(solver: snn.Solver, steps: int) -> tuple[Any, dict[str, Any]]:
        loop = common.loop_for(objective, solver, (params, key), training, steps=10**6, f_sample=256)
        last = loop.closed(common.until(loop, steps))
        return model.unwrap(last.logbook.best), {"seconds": last.logbook.seconds, "steps": last.steps}

    def with_adamw(rate: float) -> tuple[Any, dict[str, Any]]:
        def solver(steps: int) -> snn.Solver:
            return snn.Optax(optax.inject_hyperparams(adamw)(rate, float(steps)))

        paces.extend([] if paces else [through_us(solver(16), 16)[1]["seconds"] / 16])
        steps = round(seconds / paces[-1])
        trained, facts = through_us(solver(steps), steps)
        paces.append(facts["seconds"] / steps)
        return trained, facts

    def untuned() -> tuple[Any, dict[str, Any]]:
        fit = snn.fit(objective, snn.FastNewton(), params, *training, key=key, time_max=seconds)
        return model.unwrap(fit.params), {"seconds": fit.seconds, "steps": fit.history[-1]["steps"]}

    def scored(entrant: str, train: Any, *arguments: Any) -> dict[str, Any]:
        def compute() -> dict[str, Any]:
            trained, facts = train(*arguments)
            parts = {"validation": validation, "test": test}
            return facts | {
                part: accuracy(functools.partial(predict, trained), *parts[part]) for part in parts
            }

        return common.remembered(folder / f"{name}-{seconds:g}-{entrant}.json", compute)

    trials: dict[float, dict[str, Any]] = {}
    wanted = [FIRST_RATE]
    while wanted:
        trials[wanted[0]] = scored(f"adamw-{wanted[0]:g}", with_adamw, wanted[0])
        best = max(trials, key=lambda rate: trials[rate]["validation"])
        wanted = [rate for rate in (3 * best, best / 3) if not np.isclose(rate, list(trials)).any()]
    found = {
        "fast-newton, untuned": scored("fast-newton", untuned),
        f"AdamW through Optax, rate {best:.2g} of {len(trials)} tried": trials[best],
        "the plain loop": scored("plain", plain_loop, module, variables, training, best, 3 * seconds),
    }
    return [
        (f"{name}: {who}", f"{r['seconds']:.1f}", r["steps"], f"{100 * r['test']:.1f}")
        for who, r in found.items()
    ]


def main() -> None:
    options = common.parser("races.own_models", __doc__)
    options.add_argument("data", nargs="?", default="sample", help="DATA or DATA@COUNT, with a test part")
    options.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    options.add_argument("--twin_epochs", type=int, default=5, help="0 leaves the twins out")
    options.add_argument("--seconds", type=float, default=20)
    args = options.parse_args()
    data = common.load(args.data)
    print(processor().name, flush=True)
    if args.twin_epochs:
        header = "model", "seconds per epoch", "over the Network's", "test accuracy %"
        say_table(header, race_twins(data, args.twin_epochs))
    for name in args.models:
        rows = race_model(name, data, args.seconds, args.out / Path(args.data).stem)
        say_table(("entrant", "seconds", "steps", "test accuracy %"), rows)


if __name__ == "__main__":
    main()
