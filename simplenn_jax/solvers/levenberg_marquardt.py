"""Damped Gauss-Newton steps that are solved exactly, with geodesic acceleration."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from simplenn_jax.base.backend import for_cpu
from simplenn_jax.base.errors import notice
from simplenn_jax.base.instances import batch_of
from simplenn_jax.base.trees import PyTree
from simplenn_jax.config.solvers import LevenbergMarquardtOptions
from simplenn_jax.curvature import dense
from simplenn_jax.curvature.footprint import Footprint
from simplenn_jax.curvature.jacobian import Coordinates
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.objective import Objective, is_random, model_of
from simplenn_jax.solvers.damped_systems import AmongResiduals, AmongWeights, Point, System
from simplenn_jax.solvers.geodesic import Trial, accelerated
from simplenn_jax.solvers.sampling import stream
from simplenn_jax.solvers.solver import Demand, Progress, Solver
from simplenn_jax.solvers.status import Status, code, first_of

# docs/least-squares.md gives the reason for each of these.
_FIRST_DAMPING, _DROP, _BOOST, _PLUNGE = 0.1, 1 / 3, 2.0, 0.01
_FEW_WEIGHTS, _LEEWAY, _RECALL = 32, 100.0, 0.5
_ROUNDING = 4.0  # The errors in f, in units of its last place.
_CLEARLY = 100  # A decrease of so many times the noise would surely be seen.
# The side of the largest matrix for an exact step, and that of a sketch beyond it.
_SIDES = {"cpu": (4096, 2048), "accelerator": (16384, 8192)}
_LEAST_SKETCH = 128
_MOST_ATTEMPTS = 64


class LevenbergMarquardtState(NamedTuple):
    params: PyTree
    damping: Array  # The first that the next step tries; 0 before the first step.
    curvatures: Array  # G's diagonal, where an entry may fall by no more than half in a step.
    passes: Array  # Over the data, so far.
    progress: Progress  # A step is an iteration.


class LevenbergMarquardtInfo(NamedTuple):
    f: Array
    grad_norm: Array  # Before the step.
    ratio: Array  # Of the decrease to the predicted one.
    lambda_: Array  # The damping of the step that was taken.
    factorisations: Array
    passes: Array


class _Search(NamedTuple):
    """For a damping whose step lowers f."""

    damping: Array  # The next to try; or the last, once it has ended.
    best: Trial
    trials: Array
    predicted: Array  # The decrease.
    attempts: Array
    has_risen: Array  # Whether the damping has been too light.
    has_failed: Array  # Whether a step that should have lowered f clearly did not.
    has_ended: Array


def metric_for(curvatures: Array, decay: Array) -> Array:
    """The diagonal of D^2. With a regulariser, weights are measured as it measures them.

    A few weights each get their own curvature, so that their units do not matter. The many of a network learn
    better under one damping, so they share the median's, unless they are far from it.
    """
    is_known = curvatures > 0
    usual = jnp.nan_to_num(jnp.nanmedian(jnp.where(is_known, curvatures, jnp.nan)), nan=1)
    leeway = 1 if len(curvatures) <= _FEW_WEIGHTS else _LEEWAY**2
    relative = jnp.where(is_known, curvatures / usual, 1)
    return jnp.where(decay > 0, 1, usual * relative / jnp.clip(relative, 1 / leeway, leeway))


def _searched(
    system: System, f: Array, gradient: Array, damping: Array, least: Array, noise: Array
) -> _Search:
    """The damping rises until a step lowers f. While the decrease would be lost in `noise`, it falls."""

    def attempt(now: _Search) -> _Search:
        velocity, bend = system.solve(now.damping)
        predicted = (now.damping * velocity @ (system.metric * velocity) - gradient @ velocity) / 2
        trial, trials = accelerated(velocity, bend, system.metric, f, predicted)
        is_lost = predicted <= noise
        can_fall = is_lost & ~now.has_risen & (now.damping > least)
        has_ended = jnp.where(is_lost, ~can_fall, trial.f < f) | (now.attempts + 1 >= _MOST_ATTEMPTS)
        lower = jnp.maximum(_PLUNGE * now.damping, least)
        higher = _BOOST ** (1 + now.attempts // 2).astype(f.dtype) * now.damping
        return _Search(
            damping=jnp.where(has_ended, now.damping, jnp.where(can_fall, lower, higher)),
            best=trial,
            trials=now.trials + trials,
            predicted=predicted,
            attempts=now.attempts + 1,
            has_risen=now.has_risen | ~is_lost,
            has_failed=now.has_failed | (predicted > _CLEARLY * noise),
            has_ended=has_ended,
        )

    none, no = jnp.int32(0), jnp.bool_(False)
    first = _Search(jnp.maximum(damping, least), Trial(gradient, f), none, f, none, no, no, no)
    return lax.while_loop(lambda now: ~now.has_ended, attempt, first)


def _noise(f: Array, weights: Array, diagonal: Array) -> Array:
    """About how much f changes by its own rounding, and by that of the weights."""
    eps = _ROUNDING * jnp.finfo(f.dtype).eps
    jitter = jnp.sum(diagonal * (eps * weights) ** 2)
    return eps * jnp.abs(f) + jnp.sqrt(jnp.abs(f)) * jnp.sqrt(jitter) / 16 + jitter / 64


@dataclasses.dataclass(frozen=True)
class LevenbergMarquardt(LevenbergMarquardtOptions, Solver):
    """For least squares to high precision, and any other objective with up to some thousands of weights."""

    name = "levenberg-marquardt"
    unit = "iteration"
    default_limit = 100

    def _sized(self, weights: int, residuals: int) -> "LevenbergMarquardt":
        """With no choice left open."""
        most, sketch = _SIDES["cpu" if for_cpu() else "accelerator"]
        smaller = "weights" if weights <= residuals else "residuals"
        space = self.space or (smaller if min(weights, residuals) <= most and not self.sketch else "sketch")
        return dataclasses.replace(
            self, space=space, sketch=min(self.sketch or sketch, weights) if space == "sketch" else None
        )

    def _point(
        self, objective: Objective, params: PyTree, data: Examples, noise: Array
    ) -> tuple[Point, "LevenbergMarquardt"]:
        objective = dataclasses.replace(objective, bfloat16=False)  # An exact step needs exact products.
        axes = Coordinates.of(objective, params, data)
        outputs = math.prod(model_of(objective).output_shape(params, batch_of(data.instance, 1)))
        weights = len(axes.vector(params))
        solver = self._sized(weights, outputs * min(data.total, len(data.ids)))
        data = dense.in_even_chunks(objective, data, noise, outputs, weights)
        return Point(objective, params, axes, data, noise), solver

    def init(
        self, objective: Objective, params: PyTree, data: Examples, key: Array
    ) -> LevenbergMarquardtState:
        point, solver = self._point(objective, params, data, stream(key, "noise", 0))
        curvatures = jnp.zeros_like(point.axes.vector(params))
        if solver.space == "sketch":
            notice(
                f"each step is solved in a random sketch of {solver.sketch} of the {len(curvatures)} "
                "dimensions, and not exactly, to save time and memory"
            )
        if solver.space != "weights":  # The others need the metric before they have their matrix.
            curvatures = dense.diagonal_of(point.objective, params, point.axes, point.data, point.noise)
        zero = jnp.zeros((), curvatures.dtype)
        return LevenbergMarquardtState(params, zero, curvatures, zero, Progress.start())

    def step(
        self, objective: Objective, state: LevenbergMarquardtState, data: Examples, key: Array
    ) -> tuple[LevenbergMarquardtState, LevenbergMarquardtInfo]:
        return self._iterated(objective, state, data, key)[:2]

    def on_batch(
        self,
        objective: Objective,
        state: LevenbergMarquardtState,
        batch: Examples,
        key: Array,
        per_epoch: int,
    ) -> tuple[LevenbergMarquardtState, Array]:
        new, _, f = self._iterated(objective, state, batch, key)
        diverged = new.progress.status == code(Status.DIVERGED)
        new = optax.tree.where(diverged, state, new)
        return new._replace(progress=state.progress.after_step(per_epoch, diverged=diverged)), f

    def _iterated(
        self, objective: Objective, state: LevenbergMarquardtState, data: Examples, key: Array
    ) -> tuple[LevenbergMarquardtState, LevenbergMarquardtInfo, Array]:
        """With f before the step."""
        k = state.progress.steps
        point, solver = self._point(objective, state.params, data, stream(key, "noise", k))
        f, gradient = point.slope()

        def metric(diagonal: Array | None) -> Array:
            known = (
                state.curvatures if diagonal is None else jnp.maximum(_RECALL * state.curvatures, diagonal)
            )
            return metric_for(known, point.decay)

        if solver.space == "residuals":
            system = AmongResiduals(point, gradient, metric)
        else:
            system = AmongWeights(point, gradient, metric, solver.sketch, stream(key, "curvature", k))

        largest = jnp.max(system.diagonal / system.metric) + point.decay
        largest = jnp.where(largest > 0, largest, 1)
        damping = jnp.where(state.damping > 0, state.damping, _FIRST_DAMPING * largest)
        least = jnp.finfo(f.dtype).eps / 4 * jnp.minimum(largest, 1)
        noise = _noise(f, point.axes.vector(state.params), system.diagonal)
        search = _searched(system, f, gradient, damping, least, noise)

        is_sound = jnp.isfinite(f + gradient @ gradient + system.diagonal.sum())
        # At the minimum, the last step still mends the weights where f can no longer tell.
        is_taken = is_sound & (search.best.f <= f + noise)
        has_stalled = ~(is_taken & (search.predicted > noise))
        is_flat = jnp.all(gradient**2 <= 2 * _CLEARLY * noise * (system.diagonal + point.decay))
        can_end = has_stalled & (not is_random(objective))
        status = first_of(
            (~is_sound, Status.DIVERGED),
            (can_end & is_flat & ~search.has_failed, Status.CONVERGED),
            (can_end, Status.NO_DECREASE),
        )
        new_f = jnp.where(is_taken, search.best.f, f)
        ratio = jnp.nan_to_num((f - new_f) / search.predicted, posinf=0, neginf=0)
        passes = state.passes + 2 + search.trials.astype(f.dtype)
        new = LevenbergMarquardtState(
            params=optax.tree.where(is_taken, point.moved(search.best.step), state.params),
            damping=jnp.where(
                has_stalled, damping, jnp.where(search.attempts > 1, 1, _DROP) * search.damping
            ),
            curvatures=jnp.maximum(_RECALL * state.curvatures, system.diagonal),
            passes=passes,
            progress=Progress(k + 1, k + 1, status),
        )
        grad_norm = jnp.sqrt(gradient @ gradient)
        return (
            new,
            LevenbergMarquardtInfo(new_f, grad_norm, ratio, search.damping, search.attempts, passes),
            f,
        )

    def sample_size(self, total: int) -> int:
        return total

    def variants(self, model: Footprint, total: int) -> list[Solver]:
        first = self._sized(model.weights, model.outputs * total)
        if self.sketch or self.space not in (None, "sketch"):
            return [first]
        widest = _SIDES["cpu" if for_cpu() else "accelerator"][1]
        widths = [widest >> halvings for halvings in range((widest // _LEAST_SKETCH).bit_length())]
        smaller = [width for width in widths if width < first._side(model, total)]
        return [first, *(dataclasses.replace(self, space="sketch", sketch=width) for width in smaller)]

    def _side(self, model: Footprint, total: int) -> int:
        return self.sketch or (model.weights if self.space == "weights" else model.outputs * total)

    def demand(self, model: Footprint, total: int) -> Demand:
        size = model.params // model.weights
        matrices = 3 * size * self._side(model, total) ** 2
        rows = (
            4
            * size
            * max(min(dense.CHUNK_ENTRIES, 256 * model.weights), model.outputs * model.weights * model.group)
        )
        return Demand(12, 10, True, matrices + rows, 0, (4 * total, 4 * total))
