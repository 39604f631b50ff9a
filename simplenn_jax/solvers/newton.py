"""simpleNN's subsampled Gauss-Newton CG (Wang, Tan and Lin, 2020)."""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from simplenn_jax.compiling import hyperparameters
from simplenn_jax.errors import check_choice, check_int, check_real
from simplenn_jax.network.layer import PyTree
from simplenn_jax.objective import curvature, factors
from simplenn_jax.objective.examples import Examples, take
from simplenn_jax.objective.objective import Objective, is_random, mesh_of
from simplenn_jax.objective.values import dot, value, value_and_gradient, weight_decay
from simplenn_jax.solvers.cg import cg
from simplenn_jax.solvers.damping import adapt_damping
from simplenn_jax.solvers.line_search import line_search
from simplenn_jax.solvers.solver import Progress, no_progress, shuffled, stream
from simplenn_jax.solvers.status import Status, first_of

_MAX_FAILURES = 5


class NewtonState(NamedTuple):
    params: PyTree
    f: Array
    gradient: PyTree
    damping: Array
    last_alpha: Array
    failures: Array
    progress: Progress


class NewtonInfo(NamedTuple):
    f: Array
    grad_norm: Array
    alpha: Array
    ratio: Array
    damping: Array
    cg_steps: Array
    actred: Array
    prered: Array
    trials: Array


class Direction(NamedTuple):
    s: PyTree
    gs: Array
    sGs: Array
    cg_steps: Array


@hyperparameters("xi", "damping", "drop", "boost", "eta")
@dataclasses.dataclass(frozen=True)
class NewtonCG:
    """Solves (G + damping I) s = -g by CG, with G from a subsample and g from all the data.

    Attributes:
        GNsize: The subsample's size; by default 5% of the data.
        xi: CG stops at a residual of xi ||g||.
        CGmax: Or after this many products.
        damping: The first lambda.
        shuffle: False takes subsamples in the order given.
        drop: Multiplies lambda after a step that the model predicted well.
        boost: Multiplies lambda after one that it predicted badly.
        eta: The share of the predicted decrease that the line search asks for.
        product: "stored", "linearised" or "recomputed"; by default `fit` takes the fastest that fits.
        preconditioner: "kronecker", or None for simpleNN's plain CG.
    """

    name: ClassVar[str] = "newton"

    GNsize: int | None = None
    xi: float = 0.1
    CGmax: int = 250
    damping: float = 1.0
    shuffle: bool = True
    drop: float = 2 / 3
    boost: float = 3 / 2
    eta: float = 1e-4
    product: str | None = None
    preconditioner: str | None = None

    def __post_init__(self) -> None:
        if self.GNsize is not None:
            check_int("GNsize", self.GNsize)
        check_real("xi", self.xi, "[0, inf)")
        check_int("CGmax", self.CGmax)
        check_real("lambda (the damping)", self.damping, "[0, inf)")
        check_real("drop", self.drop, "(0, 1]")
        check_real("boost", self.boost, "[1, inf)")
        check_real("eta", self.eta, "[0, 1)")
        check_choice("product", self.product, (*curvature.PRODUCTS, None))
        check_choice("preconditioner", self.preconditioner, ("kronecker", None))

    def sample_size(self, total: int) -> int:
        return min(self.GNsize or math.ceil(total / 20), total)

    def init(self, objective: Objective, params: PyTree, data: Examples, key: Array) -> NewtonState:
        f, gradient = value_and_gradient(objective, params, data, stream(key, "noise", 0))
        status = first_of((~jnp.isfinite(f + dot(gradient, gradient)), Status.DIVERGED))
        damping, progress = jnp.asarray(self.damping, f.dtype), no_progress()._replace(status=status)
        return NewtonState(params, f, gradient, damping, jnp.ones_like(f), jnp.int32(0), progress)

    def step(
        self, objective: Objective, state: NewtonState, data: Examples, key: Array
    ) -> tuple[NewtonState, NewtonInfo]:
        k = state.progress.steps
        noise, next_noise = stream(key, "noise", k), stream(key, "noise", k + 1)

        sample = take(mesh_of(objective), data, self._subsample(data.total, key, k))
        s, gs, sGs, cg_steps = direction = self._direction(objective, state, sample, key)
        converged = _below_rounding(state, direction)

        def moved(alpha: Array) -> PyTree:
            return optax.tree.add_scale(state.params, alpha, s)

        search = line_search(
            lambda alpha: value(objective, moved(alpha), data, noise),
            lambda alpha: value_and_gradient(objective, moved(alpha), data, next_noise),
            state.f,
            state.gradient,
            slope=jnp.where(converged, 0, gs),
            eta=self.eta,
            hopeful=(state.last_alpha == 1) & (not is_random(objective)),
        )
        alpha, failed = search.alpha, search.alpha == 0

        actred, prered = search.f - state.f, alpha * gs + alpha**2 * sGs / 2
        ratio = jnp.where(failed, 0, actred / prered)
        damping = adapt_damping(state.damping, ratio, failed, self.drop, self.boost)

        f, gradient = search.next_f, search.next_gradient
        grad_norm = jnp.sqrt(dot(gradient, gradient))
        failures = jnp.where(failed, state.failures + 1, 0)
        status = first_of(
            (~jnp.isfinite(f + grad_norm), Status.DIVERGED),
            (converged, Status.CONVERGED),
            (failures >= _MAX_FAILURES, Status.NO_DECREASE),
        )
        new = NewtonState(moved(alpha), f, gradient, damping, alpha, failures, Progress(k + 1, k + 1, status))
        info = NewtonInfo(search.f, grad_norm, alpha, ratio, damping, cg_steps, actred, prered, search.trials)
        return new, info

    def result(self, state: NewtonState) -> PyTree:
        return state.params

    def position(self, state: NewtonState, total: int) -> float:
        return float(state.progress.steps)

    def _subsample(self, total: int, key: Array, k: Array) -> Array:
        """Consecutive parts of a permutation; the last wraps around, and then a new one is drawn."""
        size = self.sample_size(total)
        rounds, part = jnp.divmod(k, -(-total // size))
        places = (part * size + lax.iota(jnp.int32, size)) % total
        return shuffled(key, rounds, total)[places] if self.shuffle else places

    def _direction(self, objective: Objective, state: NewtonState, sample: Examples, key: Array) -> Direction:
        k, g = state.progress.steps, state.gradient
        noise = stream(key, "noise", k)
        matrix = curvature.build(objective, state.params, sample, self.product or "linearised", noise)
        shift = weight_decay(objective, sample, state.params) + state.damping
        basis = None
        if self.preconditioner is not None:
            estimate = factors.estimate(objective, state.params, sample, stream(key, "curvature", k), noise)
            basis = factors.decompose(objective, estimate)
        s, info = cg(
            lambda v: optax.tree.add_scale(curvature.multiply(matrix, v), shift, v),
            optax.tree.scale(-1, g),
            self.xi,
            self.CGmax,
            None if basis is None else lambda r: factors.precondition(objective, basis, r, shift + 1e-8),
        )
        gs = dot(g, s)
        # (G + damping I) s = -g - residual, so this costs no product.
        sGs = -gs - dot(s, info.residual) - state.damping * dot(s, s)
        return Direction(s, gs, sGs, info.steps)


def _below_rounding(state: NewtonState, direction: Direction) -> Array:
    """Whether even the undamped minimiser along s would change neither f nor the weights."""
    s, gs, sGs, _ = direction
    eps = jnp.finfo(gs.dtype).eps
    length = -gs / sGs
    same_f = -gs * length / 2 <= eps * jnp.abs(state.f)
    same_weights = length**2 * dot(s, s) <= eps**2 * dot(state.params, state.params)
    return (dot(state.gradient, state.gradient) == 0) | ((gs < 0) & (sGs > 0) & (same_f | same_weights))
