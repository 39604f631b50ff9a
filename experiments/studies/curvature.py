"""What the curvature tells: calibration, wrong labels, the best C, and the cost of `inspect`."""

import argparse
import dataclasses
import json
import tempfile
from pathlib import Path

import simplenn_jax as snn

if __name__ == "__main__":
    snn.configure()

import jax
import numpy as np

from experiments import common
from experiments.races import recipe
from simplenn_jax.base.machine import processor
from simplenn_jax.base.sizes import format_size
from simplenn_jax.cli.output import percent, say_table
from simplenn_jax.data.labels import class_indices
from simplenn_jax.tasks.calibration import fitted_calibration, reliability

LOSSES, KEY = ("mse", "cross-entropy"), jax.random.key(0)


def trained(data: snn.Dataset, loss: str, C: float, epochs: int, **options: object) -> snn.Model:
    return snn.train(data, solver="fast-newton", loss=loss, C=C, steps=epochs, f_sample=256, **options)


def inputs(model: snn.Model, data: snn.Dataset) -> tuple[np.ndarray, np.ndarray]:
    x = np.float32(data.images / model.preprocessing.scale - model.preprocessing.mean)
    return x, class_indices(data.labels, model.labels, "given")


def posterior_of(model: snn.Model, data: snn.Dataset, **options: object) -> object:
    return snn.laplace(
        snn.Objective(model.net, model.loss, model.C), model.params, *inputs(model, data), key=KEY, **options
    )


def calibration(args: argparse.Namespace) -> None:
    """The floor is the error that exact probabilities would show by chance, on so many images."""
    rows, random = [], np.random.default_rng(0)
    for spec, loss in ((spec, loss) for spec in args.data for loss in LOSSES):
        whole = common.load(spec)
        data, held = whole.split(0.1)
        model = trained(data, loss, args.C, args.epochs, calibrate=True)
        (x, y), z, fitting = (
            inputs(model, whole.test),
            model.scores(whole.test),
            (model.scores(held), inputs(model, held)[1]),
        )
        maps = (
            None,
            fitted_calibration(*fitting, with_power=False),
            fitted_calibration(*fitting),
            model.calibration,
        )
        found = [dataclasses.replace(model, calibration=each).probabilities(z) for each in maps]
        errors = [reliability(probabilities, y).error for probabilities in found]
        some = posterior_of(model, data, noise="estimate" if loss == "mse" else None).probabilities(x[:500])
        draws = (np.argmax(np.log(found[2] + 1e-30) + random.gumbel(size=z.shape), 1) for _ in range(20))
        errors += [
            reliability(np.asarray(some), y[:500]).error,
            np.mean([reliability(found[2], d).error for d in draws]),
        ]
        rows.append(
            (f"{Path(spec).name}, {loss}", percent(model.result["test_accuracy"]), *map(percent, errors))
        )
    say_table(
        ("error", "accuracy", "plain", "temperature", "ours, with val", "ours, without", "Laplace", "floor"),
        rows,
    )


def labels(args: argparse.Namespace) -> None:
    rows, random = [], np.random.default_rng(1)
    for spec, loss in ((spec, loss) for spec in args.data for loss in LOSSES):
        clean = common.load(spec)
        classes, y = np.unique(clean.labels, return_inverse=True)
        wrong = random.choice(len(y), len(y) // 10, replace=False)
        y[wrong] = (y[wrong] + random.integers(1, len(classes), len(wrong))) % len(classes)
        model = trained(data := snn.Dataset(clean.images, y), loss, args.C, args.epochs)
        z, own = model.scores(data), np.eye(len(classes))[y]
        losses = ((z - own) ** 2).sum(1) if loss == "mse" else -(own * jax.nn.log_softmax(z)).sum(1)
        shares = [np.isin(np.argsort(-s)[: len(wrong)], wrong).mean() for s in (model.suspects(data), losses)]
        rows.append(
            (f"{Path(spec).name}, {loss}", *map(percent, [(z.argmax(1) == y)[wrong].mean(), *shares]))
        )
    say_table(("a tenth of the labels changed", "of those, fitted", "found by suspects", "by the loss"), rows)


def best_C(args: argparse.Namespace) -> None:
    rows, grid = [], (0.01, 0.1, 1, 10, 100)
    for spec in args.data:
        data = common.load(spec)
        data = dataclasses.replace(data, test=data.test[:2000])
        models = {C: trained(data, "cross-entropy", C, args.epochs) for C in grid}
        best = posterior_of(models[1], data).best_C
        found = [*models.values(), trained(data, "cross-entropy", best, args.epochs)]
        rows.append(
            (Path(spec).name, f"{best:.2g}", *(percent(model.result["test_accuracy"]) for model in found))
        )
    say_table(("test accuracy", "best_C after C = 1", *(f"C = {C}" for C in grid), "with best_C"), rows)


def cost(args: argparse.Namespace) -> None:
    rows = []
    for spec in args.data:
        with tempfile.TemporaryDirectory() as name:
            file, run = recipe.as_npz(spec, Path(name)), Path(name, "run")
            common.simplenn(
                "train", file, "--solver", "fast-newton", "--epoch_max", 2, "--f_sample", 256, "--out", run
            )
            epoch = json.loads((run / "result.json").read_bytes())["seconds"] / 2
            first, second = (common.simplenn("inspect", run) for _ in range(2))
        times = first.lines[-1][0], second.lines[-1][0], 10 * epoch
        rows.append(
            (Path(spec).name, *(f"{seconds:.0f}" for seconds in times), format_size(second.peak_bytes))
        )
    say_table(("seconds", "inspect, cold", "compiled", "ten epochs", "inspect's peak"), rows)


def main() -> None:
    parts = {part.__name__: part for part in (calibration, labels, best_C, cost)}
    options = common.parser("studies.curvature", __doc__)
    options.add_argument("part", choices=parts)
    options.add_argument("data", nargs="+", help="each DATA or DATA@COUNT, with a test part")
    options.add_argument("--C", type=float, default=1)
    options.add_argument("--epochs", type=int, default=20)
    args = options.parse_args()
    print(processor().name, flush=True)
    parts[args.part](args)


if __name__ == "__main__":
    main()
