"""Newton steps along an orthogonalised gradient, in a trust region relative to each layer."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from simplenn_jax.base.backend import multiplying
from simplenn_jax.base.trees import PyTree, by_path, dtype_of, replaced
from simplenn_jax.config.solvers import FastNewtonOptions
from simplenn_jax.curvature import factors
from simplenn_jax.curvature.footprint import Footprint
from simplenn_jax.curvature.plane import curvature_along
from simplenn_jax.kernels.linear import computed_once
from simplenn_jax.kernels.vectors import dot, norm
from simplenn_jax.models.protocol import Layout
from simplenn_jax.models.sites import Anatomy, anatomy
from simplenn_jax.objective.examples import Examples, evenly, spread
from simplenn_jax.objective.objective import Objective, is_random, model_of, pretrained_paths
from simplenn_jax.objective.values import blank_loss, penalty, value_and_gradient, weight_decay
from simplenn_jax.solvers.batches import Epoch, blocks_in_batch, first_whole_epoch
from simplenn_jax.solvers.direction import direction
from simplenn_jax.solvers.plane_search import plane_search
from simplenn_jax.solvers.sampling import stream
from simplenn_jax.solvers.solver import Demand, Progress, Solver
from simplenn_jax.solvers.status import Status, first_of

# docs/fast-newton.md gives the reason for each of these.
_MOMENTUM, _REACH, _FALL, _SMOOTHING = 0.7, 3.0, 1.0, 0.7
_OPEN_STEPS, _PLANNED_STEPS, FLAT_SHARE = 100, 120, 0.6
_OPEN_AVERAGE, _PLANNED_AVERAGE = 10, 30
_SAMPLE, _LONGEST_PERIOD = 64, 32
_WHOLE_SAMPLE, _FACTOR_SAMPLE, _RELATIVE_DAMPING = 2048, 256, 0.01
_DROP, _PATIENCE = 0.8, 10
_OVERSIZE, _SHRINKING_STEPS = 4, 8


class FastNewtonState(NamedTuple):
    params: PyTree  # Where the next gradient is taken.
    average: PyTree  # The result: a running mean of the weights at which f was finite.
    velocity: PyTree  # The gradients' momentum; with all the data in the batch, the last step.
    levels: dict[str, Array]  # The root mean square of the outputs of each site that has a bias, by its name.
    slope: Array  # The running mean of g'd, for the gradient g and the direction d.
    curvature: Array  # The running mean of d'Hd; 0 until it has been measured.
    damping: Array  # Steps are 1 + damping times shorter than the model's.
    f: Array  # With all the data in the batch, f at `average`; before that, infinite.
    blank: Array  # The loss of outputs that are all zero.
    block: Array  # The blocks of this epoch that have been used.
    trouble: Array  # Rises by 2 with each step that is taken back, and falls by 1 with any other.
    stalls: Array  # Steps in a row that could lower f by no more than rounding.
    progress: Progress  # A step is a batch.


class FastNewtonInfo(NamedTuple):
    grad_norm: Array
    ratio: Array  # The step's length over the length that minimises the Gauss-Newton model.
    lambda_: Array
    batch_size: Array


class _Batch(NamedTuple):
    f: Array
    gradient: PyTree
    sample: Callable[[], Examples]  # Some of its instances, for the curvature.
    noise: Array


def _is_due(t: Array) -> Array:
    return t % jnp.clip(t // 4, 1, _LONGEST_PERIOD) == 0


@dataclasses.dataclass(frozen=True)
class FastNewton(FastNewtonOptions, Solver):
    """Minimises the same f as `NewtonCG`, much sooner. The defaults are meant for every problem."""

    name = "fast-newton"

    def init(self, objective: Objective, params: PyTree, data: Examples, key: Array) -> FastNewtonState:
        zero, none = jnp.zeros((), dtype_of(params)), jnp.int32(0)
        sites = anatomy(model_of(objective), params, data.instance).sites
        levels = {site.name: zero for site in sites if "bias" in site.roles.values()}
        numbers = (
            zero,
            zero,
            zero + self.damping,
            zero + jnp.inf,
            blank_loss(objective, params, evenly(data, _FACTOR_SAMPLE)),
            none,
            none,
            none,
        )
        return FastNewtonState(
            params, params, optax.tree.zeros_like(params), levels, *numbers, Progress.start()
        )

    def step(
        self, objective: Objective, state: FastNewtonState, data: Examples, key: Array
    ) -> tuple[FastNewtonState, FastNewtonInfo]:
        t, model = state.progress.steps, model_of(objective)
        noise = stream(key, "noise", t)
        epoch = Epoch(data, key, state.progress.iteration, self._blocks(data.total))
        count = 1 if self.horizon is not None else blocks_in_batch(epoch.number, state.block, epoch.blocks)
        f, gradient, size = epoch.gradient(objective, state.params, state.block, count, noise)
        seen = epoch.number.astype(f.dtype) * epoch.blocks + state.block.astype(f.dtype)
        found = _Batch(
            f, gradient, lambda: epoch.block(state.block, model.group, self._sample(objective)), noise
        )
        due = _is_due(t) | (state.curvature == 0)
        new, grad_norm, ratio = self._moved(objective, state, data, found, self._rate(seen, count), due)

        ended, block = jnp.divmod(state.block + count, epoch.blocks)
        status = first_of(
            ((t == 0) & (new.trouble > 0), Status.DIVERGED),
            ((count == epoch.blocks) & (grad_norm == 0) & (not is_random(objective)), Status.CONVERGED),
            (new.trouble > _PATIENCE, Status.NO_DECREASE),
            (
                (t + 1).astype(f.dtype) >= (math.inf if self.horizon is None else self.horizon),
                Status.ITERATION_LIMIT,
            ),
        )
        new = new._replace(block=block, progress=Progress(t + 1, epoch.number + ended, status))
        return new, _info(grad_norm, ratio, new.damping, size)

    def on_batch(
        self, objective: Objective, state: FastNewtonState, batch: Examples, key: Array, per_epoch: int
    ) -> tuple[FastNewtonState, Array]:
        t, noise = state.progress.steps, stream(key, "noise", state.progress.steps)
        f, gradient = value_and_gradient(objective, state.params, batch, noise)
        found = _Batch(f, gradient, lambda: spread(batch, _SAMPLE), noise)
        # The branch depends on the step alone, so that it stays a branch under `vmap` of a whole loop.
        new, *_ = self._moved(objective, state, batch, found, self._rate(t.astype(f.dtype), 1), _is_due(t))
        return new._replace(
            progress=state.progress.after_step(per_epoch, diverged=new.trouble > state.trouble)
        ), f

    def _moved(
        self,
        objective: Objective,
        state: FastNewtonState,
        data: Examples,
        batch: _Batch,
        rate: Array,
        due: Array,
    ) -> tuple[FastNewtonState, Array, Array]:
        """The new state, the gradient's norm, and the step's length over Newton's."""
        (f, gradient, sample, noise), t, model = batch, state.progress.steps, model_of(objective)
        velocity = optax.tree.add_scale(gradient, _MOMENTUM, state.velocity)
        momentum = optax.tree.add_scale(gradient, _MOMENTUM, velocity)
        parts = anatomy(model, state.params, data.instance)
        pretrained = pretrained_paths(objective, state.params)
        with multiplying(objective.bfloat16):
            d, bounded = direction(
                data.execution.mesh, state.params, momentum, parts, state.levels, pretrained
            )

        def measured() -> tuple[Array, dict[str, Array]]:
            matrix, levels = curvature_along(objective, state.params, [d], sample(), noise)
            return _smoothed(state.curvature, matrix[0, 0]), {name: levels[name] for name in state.levels}

        curvature, levels = lax.cond(due, measured, lambda: (state.curvature, state.levels))

        with jax.named_scope("update"):
            fall = jnp.abs(dot(gradient, d))
            slope = _smoothed(state.slope, fall)
            newton = jnp.where(curvature > 0, slope / curvature, jnp.where(bounded | (f <= 0), 1, f / fall))
            # Pretrained weights that already fit have much to lose and little to gain.
            edge = jnp.where(state.blank > f, jnp.abs(f / state.blank), 1) if pretrained else 1
            length = jnp.minimum(_REACH * newton, jnp.where(bounded, edge, jnp.inf))
            # A saturated softmax has no curvature, but its loss cannot fall by more than it has left.
            length = jnp.minimum(length, jnp.where(f > 0, _FALL * f / fall, jnp.inf))
            length *= rate / (1 + state.damping)
            power = _OPEN_AVERAGE if self.horizon is None else _PLANNED_AVERAGE
            share = (power + 1) / (t.astype(f.dtype) + power + 1)
            grad_norm = norm(gradient)
            # XLA would work these out again in the loop over each weight.
            length, share, sound = lax.optimization_barrier(
                (length, share, jnp.isfinite(f + length + curvature + grad_norm))
            )
            params = optax.tree.add_scale(state.params, -length, d)
            average = optax.tree.add_scale(state.average, share, optax.tree.sub(state.params, state.average))
            if objective.anchor is None:  # Rescaling would move the weights away from it.
                params, average = model.balanced(params, average)
            moved = state._replace(
                params=params,
                average=average,
                velocity=velocity,
                levels=levels,
                # From zero weights the direction had an arbitrary length, so its figures are not kept.
                slope=jnp.where(bounded, slope, 0),
                curvature=jnp.where(bounded, curvature, 0),
            )
            new = _settled(
                state, moved, sound, _shrinkage(state, parts, f - penalty(objective, data, state.params))
            )
        return _with_held(new, state, parts.held), grad_norm, length / newton

    def _rate(self, seen: Array, count: Array | int) -> Array:
        """The share of a full step after `seen` blocks. The noise that it lets in falls as 1 / time."""
        if self.horizon is None:
            return jnp.minimum(jnp.asarray(count, seen.dtype) / (1 + seen / _OPEN_STEPS), 1) ** 0.5
        left = (self.horizon - seen) / ((1 - FLAT_SHARE) * self.horizon)
        return jnp.clip(left, 0, 1) / (1 + seen / _PLANNED_STEPS) ** 0.5

    def stage(self, unit: int, total: int, is_random: bool) -> Solver:
        grown = self.horizon is None and not is_random and unit > first_whole_epoch(self._blocks(total))
        return _WholeBatch(**vars(self)) if grown else self

    def result(self, state: FastNewtonState) -> PyTree:
        return state.average

    def position(self, state: FastNewtonState, total: int) -> float:
        return int(state.progress.iteration) + int(state.block) / self._blocks(total)

    def sample_size(self, total: int) -> int:
        return min(self.batch_size, total)

    def demand(self, model: Footprint, total: int) -> Demand:
        return Demand(7, 4)

    def _sample(self, objective: Objective) -> int:
        """A pretrained network takes so few steps that a whole batch for the curvature would halve them."""
        return min(_SAMPLE, max(self.batch_size // 4, 1)) if objective.pretrained else _SAMPLE

    def _blocks(self, total: int) -> int:
        return math.ceil(total / self.batch_size)


@dataclasses.dataclass(frozen=True)
class _WholeBatch(FastNewton, abstract=True):
    """With no noise left, each step is one of preconditioned CG on the Gauss-Newton system, made afresh."""

    def demand(self, model: Footprint, total: int) -> Demand:
        return Demand(11, 12, curvature_bytes=4 * model.factors, has_factors=True)

    def step(
        self, objective: Objective, state: FastNewtonState, data: Examples, key: Array
    ) -> tuple[FastNewtonState, FastNewtonInfo]:
        t, epoch, _ = state.progress
        first = jnp.isinf(state.f)
        params, previous = optax.tree.where(
            first, (state.average, optax.tree.zeros_like(state.velocity)), (state.params, state.velocity)
        )
        f, gradient = value_and_gradient(objective, params, data)
        # The same instances and draws at every step keep the directions conjugate on a quadratic.
        found = factors.estimate(
            objective, params, evenly(data, _FACTOR_SAMPLE), stream(key, "curvature", 0), None
        )
        basis, decay = factors.decompose(data.execution.mesh, found), weight_decay(objective, data, params)
        d = factors.precondition(basis, gradient, decay, relative=_RELATIVE_DAMPING)
        step, predicted = plane_search(
            objective, params, f, gradient, [d, previous], evenly(data, _WHOLE_SAMPLE)
        )
        step = optax.tree.scale(1 / (1 + state.damping), step)

        rounding, grad_norm = jnp.finfo(f.dtype).eps * jnp.abs(f), norm(gradient)
        stalls = jnp.where(jnp.abs(predicted) <= rounding, state.stalls + 1, 0)
        moved = state._replace(
            params=optax.tree.add(params, step), average=params, velocity=step, f=f, stalls=stalls
        )
        new = _settled(state, moved, jnp.isfinite(predicted + grad_norm) & (f <= state.f + 16 * rounding), {})
        status = first_of(
            (((grad_norm == 0) & (new.f == f)) | (new.stalls >= _PATIENCE), Status.CONVERGED),
            (new.trouble > _PATIENCE, Status.NO_DECREASE),
        )
        new = new._replace(progress=Progress(t + 1, epoch + 1, status))
        return new, _info(grad_norm, 1 / (1 + state.damping), new.damping, data.count)


def _smoothed(mean: Array, new: Array) -> Array:
    return jnp.where(mean == 0, new, _SMOOTHING * mean + (1 - _SMOOTHING) * new)


def _shrinkage(state: FastNewtonState, parts: Anatomy, loss: Array) -> dict[str, Array]:
    """For each weight, a factor below 1 if the run has just begun and its outputs are far too large.

    Steps would make such outputs cancel, and leave a network that is still at the wrong scale.
    """
    depth = max(1, sum(isinstance(role, Layout) for role in parts.roles.values()))
    due = (
        (state.progress.steps < _SHRINKING_STEPS) & (state.curvature == 0) & (loss > _OVERSIZE * state.blank)
    )
    factor = jnp.where(due & (state.blank > 0) & jnp.isfinite(loss), (state.blank / loss) ** (0.5 / depth), 1)
    factor = lax.optimization_barrier(factor)
    return {path: factor for path in parts.roles}


def _settled(
    state: FastNewtonState, moved: FastNewtonState, sound: Array, shrinkage: dict[str, Array]
) -> FastNewtonState:
    """`moved` with less damping; or a fresh start from the result, shrunk or else with more damping."""
    shrinks, leaves = next(iter(shrinkage.values()), 1) < 1, by_path(state.average)
    start = replaced(state.average, {path: factor * leaves[path] for path, factor in shrinkage.items()})
    velocity, slope, curvature = optax.tree.zeros_like((state.velocity, state.slope, state.curvature))
    back = state._replace(params=start, average=start, velocity=velocity, slope=slope, curvature=curvature)
    back = back._replace(
        damping=jnp.where(shrinks, state.damping, 4 * state.damping + 3),
        trouble=jnp.where(shrinks, 0, state.trouble + 2),
    )
    damping = jnp.where(1 + state.damping > 1, _DROP * state.damping, 0)
    moved = moved._replace(damping=damping, trouble=jnp.maximum(state.trouble - 1, 0))
    goes_on = sound & jnp.logical_not(shrinks)
    new = optax.tree.where(goes_on, moved, back)
    # If each of these two were made from the other's old value, XLA could update neither in place.
    average = jax.tree.map(computed_once, new.average)
    return new._replace(params=optax.tree.where(goes_on, moved.params, average), average=average)


def _with_held(new: FastNewtonState, old: FastNewtonState, held: Collection[str]) -> FastNewtonState:
    """No step moves the model's state, so XLA need not compile the loops that would."""

    def kept(moved: PyTree, before: PyTree) -> PyTree:
        leaves = by_path(before)
        return replaced(moved, {path: leaves[path] for path in held})

    return new._replace(
        params=kept(new.params, old.params),
        average=kept(new.average, old.average),
        velocity=kept(new.velocity, old.velocity),
    )


def _info(grad_norm: Array, ratio: Array, damping: Array, size: Array) -> FastNewtonInfo:
    # JSON has no NaN, which a step that is taken back would give.
    return FastNewtonInfo(jnp.nan_to_num(grad_norm), jnp.nan_to_num(ratio), damping, size)
