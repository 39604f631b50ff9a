"""Damped Gauss-Newton steps that are solved exactly, with geodesic acceleration."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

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
from simplenn_jax.solvers.damped_systems import AmongResiduals, AmongWeights, Point
from simplenn_jax.solvers.damping_search import damped_step
from simplenn_jax.solvers.sampling import stream
from simplenn_jax.solvers.solver import Demand, Progress, Solver
from simplenn_jax.solvers.status import Status, code, first_of

# docs/least-squares.md gives the reason for each of these.
_FEW_WEIGHTS, _LEEWAY, _RECALL = 32, 100.0, 0.5
# The side of the largest matrix for an exact step, and that of a sketch beyond it.
_SIDES = {"cpu": (4096, 2048), "accelerator": (16384, 8192)}
_LEAST_SKETCH = 128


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


def _remembered(curvatures: Array, diagonal: Array) -> Array:
    """A weight that has ceased to matter keeps its last curvature, which would else fall to nothing."""
    return jnp.where(diagonal > 0, jnp.maximum(_RECALL * curvatures, diagonal), curvatures)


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
            known = state.curvatures if diagonal is None else _remembered(state.curvatures, diagonal)
            return metric_for(known, point.decay)

        if solver.space == "residuals":
            system = AmongResiduals(point, gradient, metric)
        else:
            system = AmongWeights(point, gradient, metric, solver.sketch, stream(key, "curvature", k))

        found = damped_step(system, point.axes.vector(state.params), f, gradient, point.decay, state.damping)

        grad_norm = jnp.sqrt(gradient @ gradient)
        is_sound = jnp.isfinite(f + grad_norm + system.diagonal.sum())
        can_end = found.has_stalled & (not is_random(objective))
        status = first_of(
            (~is_sound, Status.DIVERGED),
            (can_end & found.is_minimum, Status.CONVERGED),
            (can_end, Status.NO_DECREASE),
        )
        passes = state.passes + 2 + found.trials.astype(f.dtype)
        new = LevenbergMarquardtState(
            params=optax.tree.where(is_sound, point.moved(found.step), state.params),
            damping=found.next_damping,
            curvatures=_remembered(state.curvatures, system.diagonal),
            passes=passes,
            progress=Progress(k + 1, k + 1, status),
        )
        info = LevenbergMarquardtInfo(
            found.f, grad_norm, found.ratio, found.damping, found.factorisations, passes
        )
        return new, info, f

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
        # A sum's matrix, its copy in the all-reduce and a factor; and a chunk's rows on their way to them.
        matrices = 3 * self._side(model, total) ** 2
        usual_chunk = min(dense.CHUNK_ENTRIES, 256 * model.weights)
        rows = 4 * max(usual_chunk, model.outputs * model.weights * model.group)
        size = model.params // model.weights
        return Demand(12, 10, True, size * (matrices + rows), 0, (4 * total, 4 * total))
