"""NIST's nonlinear regressions with certified answers (StRD), from both starts, beside MINPACK."""

import simplenn_jax as snn

snn.configure(1, float64=True)

import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.numpy import cos, exp, pi, sin

from experiments import common
from simplenn_jax.cli.output import say_table

SOLVED_DIGITS = 4


def _rational(b: Any, x: Any) -> Any:
    degree = len(b) // 2
    return jnp.polyval(b[degree::-1], x) / (1 + x * jnp.polyval(b[:degree:-1], x))


def _peaks(b: Any, x: Any) -> Any:
    return b[0] * exp(-b[1] * x) + sum(b[i] * exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))


def _cycles(b: Any, x: Any) -> Any:
    waves = (12, b[1], b[2]), b[3:6], b[6:9]
    return b[0] + sum(c * cos(2 * pi * x / period) + s * sin(2 * pi * x / period) for period, c, s in waves)


# A model whose name lacks the number serves all problems of that name.
MODELS = {
    "Bennett": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _cycles,
    "Eckerle": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss": _peaks,
    "Hahn": _rational,
    "Kirby": _rational,
    "Lanczos": lambda b, x: b[::2] @ exp(-b[1::2] * x),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x, t: b[0] - b[1] * x * exp(-b[2] * t),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / pi,
    "Thurber": _rational,
}


def read(file: Path) -> tuple[np.ndarray, np.ndarray]:
    """The two starts and the certified values, a row each; and the table of y and x."""
    text = file.read_text()
    values = np.loadtxt(re.findall(r"(?m)^ *b\d+ *=(.*)", text), usecols=(0, 1, 2))
    table = np.loadtxt(text.rpartition("Data:")[2].splitlines()[1:])
    if file.stem == "Nelson":
        table[:, 0] = np.log(table[:, 0])
    return values.T, table


def digits(found: Any, certified: np.ndarray) -> float:
    """Of the worst parameter. NIST certifies eleven."""
    return float(-np.log10(np.clip(np.nan_to_num(np.abs(found / certified - 1), nan=1).max(), 1e-11, 1)))


def rows(file: Path) -> list[list[Any]]:
    (*starts, certified), table = read(file)
    model = MODELS.get(file.stem) or MODELS[file.stem[:-1]]

    def residual(b: Any, row: Any) -> Any:
        return model(b, *row[1:]) - row[0]

    residuals = jax.jit(lambda b: jax.vmap(residual, (None, 0))(b, table))
    jacobian = jax.jit(jax.jacfwd(residuals))
    tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": 10_000, "x_scale": "jac"}
    found = []
    for number, start in enumerate(starts, 1):
        ours = snn.least_squares((residual, table), start)
        theirs = scipy.optimize.least_squares(residuals, start, jacobian, method="lm", **tight)
        scores = digits(ours.params, certified), digits(theirs.x, certified)
        found.append([f"{file.stem}, start {number}", str(ours.status), len(ours.history), *scores])
    return found


def main() -> None:
    options = common.parser("least_squares.certified", __doc__)
    options.add_argument("folder", type=Path, help="It holds NIST's .dat files.")
    table = [row for file in sorted(options.parse_args().folder.glob("*.dat")) for row in rows(file)]
    solved = [sum(row[column] >= SOLVED_DIGITS for row in table) for column in (-2, -1)]
    cells = [[*row[:-2], f"{row[-2]:.1f}", f"{row[-1]:.1f}"] for row in table]
    say_table(
        ["problem", "status", "steps", "our digits", "MINPACK's"], [*cells, ["solved", "", "", *solved]]
    )


if __name__ == "__main__":
    main()
