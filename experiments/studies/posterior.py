"""How far the approximate structures of `laplace` are from the exact one, near the data and far from it."""

from typing import Any

import simplenn_jax as snn

snn.configure(float64=True)

import jax
import numpy as np

from experiments import common
from experiments.least_squares.problems import glorot, network
from simplenn_jax.cli.output import say_table

KEY = jax.random.key(0)


def regression(inputs: int) -> tuple[Any, ...]:
    """The problem, the noise, and inputs near the data and far from it."""
    rng = np.random.default_rng(0)
    x, near = rng.uniform(-1, 1, (2, 200, inputs))
    y = np.sin(3 * x).sum(1) + rng.normal(0, 0.1, 200)
    objective = snn.Objective(jax.vmap(network, (None, 0)), C=50)
    fit = snn.fit(objective, snn.LevenbergMarquardt(), glorot(0, inputs, 24, 24, 1), x, y, key=KEY)
    # f implies a noise of 1/2, so the same weights are the mode for a noise of 0.01 and a prior of 1.
    return (snn.Objective(objective.model, C=1), fit.params, x, y), 0.01, near, near + 2 * np.sign(near)


def classification() -> tuple[Any, ...]:
    data = snn.load_dataset()
    x, near = data.images[:200] / 255, data.test.images[:50] / 255
    layers = (
        snn.Conv(6, 3),
        snn.Relu(),
        snn.MaxPool(2),
        snn.Conv(8, 3),
        snn.Relu(),
        snn.MaxPool(2),
        snn.Dense(10),
    )
    objective = snn.Objective(snn.Network(data.dim, layers), C=10)
    fit = snn.fit(
        objective,
        snn.NewtonCG(),
        snn.init_params(KEY, objective.model),
        x,
        data.labels[:200],
        key=KEY,
        steps=25,
    )
    return (snn.Objective(objective.model, C=0.2), fit.params, x, data.labels[:200]), 0.01, near, 1 - near


def row(name: str, problem: tuple[Any, ...], noise: float | None, *places: np.ndarray) -> list[str]:
    def deviations(structure: str) -> list[np.ndarray]:
        posterior = snn.laplace(*problem, noise=noise, structure=structure)
        return [np.sqrt(posterior.outputs(x)[1]) for x in places]

    exact, cells = deviations("exact"), [name]
    for structure in ("kronecker", "last-layer"):
        for found, wanted in zip(deviations(structure), exact, strict=True):
            cells.append("{1:.2g} ({0:.2g} to {2:.2g})".format(*np.percentile(found / wanted, (5, 50, 95))))
    return cells


def main() -> None:
    common.parser("studies.posterior", __doc__).parse_args()
    rows = [row(f"regression on {count} inputs", *regression(count)) for count in (1, 4)]
    rows.append(row("a CNN on 200 images", *classification()))
    say_table(("deviation over the exact one", "kronecker, near", "far", "last-layer, near", "far"), rows)


if __name__ == "__main__":
    main()
