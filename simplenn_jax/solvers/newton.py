"""simpleNN's subsampled Gauss-Newton CG (Wang, Tan and Lin, 2020)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from simplenn_jax.base.backend import for_cpu
from simplenn_jax.base.trees import PyTree
from simplenn_jax.config.solvers import PRODUCTS, NewtonOptions
from simplenn_jax.curvature import factors, products
from simplenn_jax.curvature.footprint import Footprint
from simplenn_jax.kernels.vectors import dot
from simplenn_jax.objective.examples import Examples, spread, take
from simplenn_jax.objective.objective import Objective, is_random
from simplenn_jax.objective.values import value, value_and_gradient, weight_decay
from simplenn_jax.solvers.cg import cg
from simplenn_jax.solvers.damping import adapt_damping
from simplenn_jax.solvers.line_search import line_search
from simplenn_jax.solvers.sampling import shuffled, stream
from simplenn_jax.solvers.solver import Demand, Progress, Record, Solver
from simplenn_jax.solvers.status import Status, first_of

_MAX_FAILURES = 5
_USUAL_CG_STEPS = 30
# docs/solvers.md gives the measurements behind it.
_LEAST_SUBSAMPLE = 256
# Storing the Jacobian takes a backward pass per output, and halves each of some 30 products.
_MOST_STORED_OUTPUTS = 32


class NewtonState(NamedTuple):
    params: PyTree  # The weights.
    f: Array  # At `params`, over all the data.
    gradient: PyTree  # Likewise.
    damping: Array  # The lambda of the next iteration.
    last_alpha: Array  # The step size that the last line search found.
    failures: Array  # Line searches in a row that found none.
    progress: Progress  # A step is an iteration.


class NewtonInfo(NamedTuple):
    """The figures of simpleNN's log, and the line search's trials."""

    f: Array
    grad_norm: Array
    alpha: Array
    ratio: Array
    lambda_: Array
    cg_steps: Array
    actred: Array
    prered: Array
    trials: Array


class Direction(NamedTuple):
    s: PyTree
    gs: Array
    sGs: Array
    cg_steps: Array


@dataclasses.dataclass(frozen=True)
class NewtonCG(NewtonOptions, Solver):
    """Solves (G + damping I) s = -g by CG, with G from a subsample and g from all the data."""

    name = "newton"
    unit = "iteration"
    default_limit = 100

    def sample_size(self, total: int) -> int:
        return min(self.GNsize or max(math.ceil(total / 20), _LEAST_SUBSAMPLE), total)

    def init(self, objective: Objective, params: PyTree, data: Examples, key: Array) -> NewtonState:
        f, gradient = value_and_gradient(objective, params, data, stream(key, "noise", 0))
        status = first_of((~jnp.isfinite(f + dot(gradient, gradient)), Status.DIVERGED))
        damping, progress = jnp.asarray(self.damping, f.dtype), Progress.start()._replace(status=status)
        return NewtonState(params, f, gradient, damping, jnp.ones_like(f), jnp.int32(0), progress)

    def step(
        self, objective: Objective, state: NewtonState, data: Examples, key: Array
    ) -> tuple[NewtonState, NewtonInfo]:
        sample = take(data, self._subsample(data.total, key, state.progress.steps))
        return self._iterated(objective, state, data, sample, key)

    def on_batch(
        self, objective: Objective, state: NewtonState, batch: Examples, key: Array, per_epoch: int
    ) -> tuple[NewtonState, Array]:
        """The curvature is that of the whole batch, unless `GNsize` is smaller."""
        f, gradient = value_and_gradient(
            objective, state.params, batch, stream(key, "noise", state.progress.steps)
        )
        sample = spread(batch, self.GNsize or len(batch.ids))
        new, _ = self._iterated(objective, state._replace(f=f, gradient=gradient), batch, sample, key)
        diverged = ~jnp.isfinite(f + new.f + dot(new.params, new.params))
        new = optax.tree.where(diverged, state, new)
        return new._replace(progress=state.progress.after_step(per_epoch, diverged=diverged)), f

    def passes(self, state: NewtonState, history: Sequence[Record], total: int) -> float:
        """The first gradient, each line search's trials, and CG's products over the subsample."""
        share = self.sample_size(total) / total
        return 1 + sum(record.get("trials", 1) + share * record.get("cg_steps", 0) for record in history)

    def _iterated(
        self, objective: Objective, state: NewtonState, data: Examples, sample: Examples, key: Array
    ) -> tuple[NewtonState, NewtonInfo]:
        k = state.progress.steps
        noise, next_noise = stream(key, "noise", k), stream(key, "noise", k + 1)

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

    def variants(self, model: Footprint, total: int) -> list[Solver]:
        # The stored form trades arithmetic for reads of memory. On a GPU, simpleNN does without it too.
        stores = (
            self.Jacobian is None
            and for_cpu()
            and not model.outside_sites
            and model.group == 1
            and model.outputs <= _MOST_STORED_OUTPUTS
        )
        forms = PRODUCTS if stores else PRODUCTS[1:]
        if self.product or self.Jacobian:
            forms = [self.product or "stored"]
        return [
            dataclasses.replace(self, product=p, Jacobian=None, GNsize=self.sample_size(total)) for p in forms
        ]

    def demand(self, model: Footprint, total: int) -> Demand:
        # A product's passes, the bytes that it keeps per instance, and its cost in gradients.
        forms = {"stored": (9, model.stored, 2 / 3), "recomputed": (8, 0, 5 / 3)}
        passes, kept, cost = forms.get(self.product or "", (8, model.residuals, 4 / 3))
        extra, cost = self.preconditioner is not None, cost * self.sample_size(total)
        longest = total + min(_USUAL_CG_STEPS, self.CGmax) * cost, total + self.CGmax * cost
        return Demand(6, passes + 2 * extra, True, 4 * extra * model.factors, kept, longest, extra)

    def _subsample(self, total: int, key: Array, k: Array) -> Array:
        """Consecutive parts of a permutation; the last wraps around, and then a new one is drawn."""
        size = self.sample_size(total)
        rounds, part = jnp.divmod(k, -(-total // size))
        places = (part * size + lax.iota(jnp.int32, size)) % total
        return shuffled(key, rounds, total)[places] if self.shuffle else places

    def _direction(self, objective: Objective, state: NewtonState, sample: Examples, key: Array) -> Direction:
        k, g = state.progress.steps, state.gradient
        noise = stream(key, "noise", k)
        matrix = products.build(objective, state.params, sample, noise, self.product or "linearised")
        shift = weight_decay(objective, sample, state.params) + state.damping
        basis = None
        if self.preconditioner is not None:
            estimate = factors.estimate(objective, state.params, sample, stream(key, "curvature", k), noise)
            basis = factors.decompose(sample.execution.mesh, estimate)
        s, info = cg(
            lambda v: optax.tree.add_scale(products.multiply(matrix, v), shift, v),
            optax.tree.scale(-1, g),
            self.xi,
            self.CGmax,
            None if basis is None else lambda r: factors.precondition(basis, r, shift + 1e-8),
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
