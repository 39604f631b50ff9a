"""Functions and differential equations with known solutions, for small networks of tanh units."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Layers = list[tuple[Array, Array]]
VISCOSITY = 0.01 / np.pi


class Problem(NamedTuple):
    terms: dict[str, tuple[Callable[..., Array], Any]]
    params: Layers
    points: np.ndarray  # Where the error is measured.
    solution: np.ndarray
    seconds: float  # The length of a race.

    def error(self, params: Layers) -> float:
        """Relative, in the L2 norm."""
        found = _values(params, self.points)
        return float(np.linalg.norm(found - self.solution) / np.linalg.norm(self.solution))


def glorot(seed: int, *widths: int) -> Layers:
    keys = jax.random.split(jax.random.key(seed), len(widths) - 1)
    draw = jax.nn.initializers.glorot_normal()
    return [
        (draw(key, shape, float), jnp.zeros(shape[1]))
        for key, shape in zip(keys, itertools.pairwise(widths), strict=True)
    ]


def network(params: Layers, point: Array) -> Array:
    for matrix, bias in params[:-1]:
        point = jnp.tanh(point @ matrix + bias)
    matrix, bias = params[-1]
    return (point @ matrix + bias)[0]


_values = jax.jit(jax.vmap(network, (None, 0)))


def misfit(params: Layers, pair: tuple[Array, Array]) -> Array:
    return network(params, pair[0]) - pair[1]


def laplacian(params: Layers, point: Array) -> Array:
    return jnp.trace(jax.hessian(network, 1)(params, point))


def _grid(low: float, high: float) -> np.ndarray:
    return np.stack(np.meshgrid(*[np.linspace(low, high, 101)] * 2), -1).reshape(-1, 2)


def _edge(rng: np.random.Generator, count: int) -> np.ndarray:
    """Of the unit square."""
    points = rng.uniform(size=(count, 2))
    points[np.arange(count), np.arange(count) % 2] = np.arange(count) // 2 % 2
    return points


def _wave_and_bump(points: np.ndarray) -> np.ndarray:
    x, y = points.T
    return np.sin(3 * x) * np.cos(4 * y) + np.exp(-4 * x**2 - 4 * y**2)


def function(seed: int, widths: tuple[int, ...] = (24, 24), count: int = 2000) -> Problem:
    points, grid = np.random.default_rng(seed).uniform(-1, 1, (count, 2)), _grid(-1, 1)
    terms = {"fit": (misfit, (points, _wave_and_bump(points)))}
    return Problem(terms, glorot(seed, 2, *widths, 1), grid, _wave_and_bump(grid), 16)


def _poisson_equation(params: Layers, point: Array) -> Array:
    return laplacian(params, point) + 2 * np.pi**2 * jnp.sin(np.pi * point).prod()


def poisson(seed: int, widths: tuple[int, ...] = (24, 24), counts: tuple[int, int] = (900, 200)) -> Problem:
    rng, grid = np.random.default_rng(seed), _grid(0, 1)
    terms = {
        "inside": (_poisson_equation, rng.uniform(size=(counts[0], 2))),
        "edge": (network, _edge(rng, counts[1])),
    }
    return Problem(terms, glorot(seed, 2, *widths, 1), grid, np.sin(np.pi * grid).prod(1), 16)


def _burgers_equation(params: Layers, point: Array) -> Array:
    u, (u_x, u_t) = jax.value_and_grad(network, 1)(params, point)
    return u_t + u * u_x - VISCOSITY * jax.hessian(network, 1)(params, point)[0, 0]


def _cole_hopf(points: np.ndarray) -> np.ndarray:
    """The solution of Burgers' equation from -sin(pi x), by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    origins = np.pi * (points[:, :1] - 2 * np.sqrt(VISCOSITY * points[:, 1:]) * nodes)
    density = weights * np.exp(-np.cos(origins) / (2 * np.pi * VISCOSITY))
    return -(np.sin(origins) * density).sum(1) / density.sum(1)


def burgers(seed: int) -> Problem:
    """A third of the points inside lie about the shock."""
    rng = np.random.default_rng(seed)
    inside = rng.uniform((-1, 0), (1, 1), (3000, 2))
    inside[:1000, 0] = rng.normal(0, 0.03, 1000)
    edge = rng.uniform((-1, 0), (1, 1), (400, 2))
    edge[:200, 1] = 0
    edge[200:, 0] = np.sign(edge[200:, 0])
    grid = np.stack(np.meshgrid(np.linspace(-1, 1, 256), np.arange(100) / 100), -1).reshape(-1, 2)
    terms = {"inside": (_burgers_equation, inside), "edge": (misfit, (edge, -np.sin(np.pi * edge[:, 0])))}
    return Problem(terms, glorot(seed, 2, 20, 20, 20, 1), grid, _cole_hopf(grid), 48)


def _standing_wave(points: Any) -> Array:
    return jnp.sin(np.pi * points[..., 0]) * jnp.sin(4 * np.pi * points[..., 1])


def _helmholtz_equation(params: Layers, point: Array) -> Array:
    return laplacian(params, point) + network(params, point) - (1 - 17 * np.pi**2) * _standing_wave(point)


def helmholtz(seed: int) -> Problem:
    """No constant of the solver was chosen on this problem."""
    rng, grid = np.random.default_rng(seed), _grid(0, 1)
    terms = {"inside": (_helmholtz_equation, rng.uniform(size=(1500, 2))), "edge": (network, _edge(rng, 300))}
    return Problem(terms, glorot(seed, 2, 28, 28, 1), grid, np.asarray(_standing_wave(grid)), 16)


PROBLEMS = {problem.__name__: problem for problem in (function, poisson, burgers, helmholtz)}
