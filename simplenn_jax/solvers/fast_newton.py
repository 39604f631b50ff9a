"""A Gauss-Newton method on mini-batches, with Kronecker-factored curvature and no learning rate."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from simplenn_jax.base.errors import check_int, check_real
from simplenn_jax.base.options import option
from simplenn_jax.base.trees import PyTree, dot, dtype_of
from simplenn_jax.curvature import factors
from simplenn_jax.curvature.footprint import Footprint
from simplenn_jax.objective.examples import Examples, take
from simplenn_jax.objective.objective import Objective, model_of
from simplenn_jax.objective.values import value_and_gradient, weight_decay
from simplenn_jax.solvers.damping import adapt_damping
from simplenn_jax.solvers.plane_search import Batch, plane_search
from simplenn_jax.solvers.sampling import shuffled, stream
from simplenn_jax.solvers.solver import Demand, Progress, Solver
from simplenn_jax.solvers.status import Status, first_of

# docs/fast-newton.md gives the reason for each of these.
_SAMPLE, _MOST_PARTS, _FACTOR_SAMPLE = 8, 32, 32
_FACTOR_PERIOD, _FACTOR_MEMORY, _BASIS_PERIOD = 16, 10, 32
_SETTLED_STEP, _SETTLED_SLOWDOWN = 256, 3
_DROP, _BOOST, _FLOOR = 0.8, 1.25, 0.02
_TRUST_EPOCHS, _TRUST_BLOCKS = 1, 200
_GROWTH_START, _DOUBLING_EPOCHS = 15, 4
_AVERAGE_POWER = 10
_WORST_RATIO, _PATIENCE = -10, 10


class FastNewtonState(NamedTuple):
    params: PyTree
    average: PyTree
    previous: PyTree
    factors: dict[str, Any]
    basis: dict[str, Any]
    damping: Array
    stiffness: Array
    order: Array
    block: Array
    rejections: Array
    flats: Array
    progress: Progress


class FastNewtonInfo(NamedTuple):
    grad_norm: Array
    ratio: Array
    lambda_: Array
    batch_size: Array


@dataclasses.dataclass(frozen=True)
class FastNewton(Solver):
    """Minimises the same f as `NewtonCG`, much sooner. The defaults are meant for every problem."""

    name = "fast-newton"
    other_limit_flags = ("iter_max",)

    damping: float = option(1.0, "fast-newton: the first damping. Default 1.", flag="lambda")
    batch_size: int = option(128, "fast-newton: the first batch size. Default 128.", flag="first_batch")

    def __post_init__(self) -> None:
        check_real("lambda (the damping)", self.damping, "[0, inf)")
        check_int("batch_size", self.batch_size)

    def init(self, objective: Objective, params: PyTree, data: Examples, key: Array) -> FastNewtonState:
        def curvature() -> tuple[factors.Factors, factors.Factors]:
            return (estimate := factors.estimate(objective, params, data, key, None)), factors.decompose(
                data.execution.mesh, estimate
            )

        estimate, basis = jax.tree.map(jnp.zeros_like, jax.eval_shape(curvature))
        damping, order, zero = (
            jnp.asarray(self.damping, dtype_of(params)),
            jnp.zeros(data.total, jnp.int32),
            jnp.int32(0),
        )
        previous, stiffness = optax.tree.zeros_like((params, damping))
        return FastNewtonState(
            params,
            params,
            previous,
            estimate,
            basis,
            damping,
            stiffness,
            order,
            zero,
            zero,
            zero,
            Progress.start(),
        )

    def step(
        self, objective: Objective, state: FastNewtonState, data: Examples, key: Array
    ) -> tuple[FastNewtonState, FastNewtonInfo]:
        t, epoch, _ = state.progress
        blocks, decay = self._blocks(data.total), weight_decay(objective, data, state.params)
        order = lax.cond(state.block == 0, lambda: shuffled(key, epoch, data.total), lambda: state.order)
        count, trust = _schedule(state, blocks)
        f, size, batch = _batch(objective, state._replace(order=order), data, key, blocks, count, trust)

        estimate, basis = _refresh(objective, state._replace(order=order), data, key)
        direction = factors.precondition(basis, batch.gradient, state.damping + decay + 1e-12)
        directions = [direction, state.previous]
        move = plane_search(objective, state.params, directions, batch, decay, state.damping, state.stiffness)

        with jax.named_scope("update"):
            rejected = ~(move.ratio > _WORST_RATIO)
            step = optax.tree.where(rejected, optax.tree.zeros_like(move.step), move.step)
            params = optax.tree.add(state.params, step)
            damping = adapt_damping(state.damping, move.ratio, rejected, _DROP, _BOOST)
            damping = jnp.maximum(damping, _FLOOR * (1 - (count / blocks).astype(f.dtype)))
            share = jnp.where(batch.whole, 1, (_AVERAGE_POWER + 1) / (t.astype(f.dtype) + 1 + _AVERAGE_POWER))
            average = optax.tree.add_scale(state.average, share, optax.tree.sub(params, state.average))
            stiffness = jnp.where(rejected, 0, move.stiffness)
            params, average, step = model_of(objective).balanced(params, average, step)

        grad_norm = jnp.sqrt(dot(batch.gradient, batch.gradient))
        flat = batch.whole & (jnp.abs(move.predicted) <= jnp.finfo(f.dtype).eps * jnp.abs(f))
        rejections, flats = jnp.where(rejected, state.rejections + 1, 0), jnp.where(flat, state.flats + 1, 0)
        status = first_of(
            (~jnp.isfinite(f + grad_norm), Status.DIVERGED),
            (batch.whole & (grad_norm == 0), Status.CONVERGED),
            (rejections >= _PATIENCE, Status.NO_DECREASE),
            (flats >= _PATIENCE, Status.CONVERGED),
        )
        ended, block = jnp.divmod(state.block + count, blocks)
        progress = Progress(t + 1, epoch + ended, status)
        new = FastNewtonState(
            params,
            average,
            step,
            estimate,
            basis,
            damping,
            stiffness,
            order,
            block,
            rejections,
            flats,
            progress,
        )
        return new, FastNewtonInfo(grad_norm, jnp.where(rejected, 0, move.ratio), damping, size)

    def result(self, state: FastNewtonState) -> PyTree:
        return state.average

    def position(self, state: FastNewtonState, total: int) -> float:
        return int(state.progress.iteration) + int(state.block) / self._blocks(total)

    def sample_size(self, total: int) -> int:
        return min(self.batch_size, total)

    def demand(self, model: Footprint, total: int) -> Demand:
        return Demand(copies=9, passes=16, curvature_bytes=8 * model.factors)

    def upgraded(self, version: int, saved: dict[str, Any], fresh: dict[str, Any]) -> dict[str, Any]:
        # Version 1 numbered the factors by layer. They are estimated again within a few steps.
        return fresh | saved

    def _blocks(self, total: int) -> int:
        return math.ceil(total / self.batch_size)


def _schedule(state: FastNewtonState, blocks: int) -> tuple[Array, Array]:
    """The blocks in this step's batch, and the trust in their gradient.

    The noise that a step lets in, trust / blocks, falls as 1 / time. Short steps do that best at first;
    later the batch grows, until it is all the data.
    """
    epoch, dtype = state.progress.iteration, state.damping.dtype
    doublings = jnp.clip((epoch.astype(jnp.float32) - _GROWTH_START) / _DOUBLING_EPOCHS, 0, 30)
    wanted, left = jnp.minimum((2**doublings + 1e-3).astype(jnp.int32), blocks), blocks - state.block
    count = left // jnp.maximum(left // wanted, 1)  # The batches of an epoch have nearly one size.
    seen = epoch.astype(dtype) * blocks + state.block.astype(dtype)
    trust = count.astype(dtype) / (1 + seen / max(_TRUST_EPOCHS * blocks, _TRUST_BLOCKS))
    return count, jnp.minimum(trust, 1)


def _batch(
    objective: Objective,
    state: FastNewtonState,
    data: Examples,
    key: Array,
    blocks: int,
    count: Array,
    trust: Array,
) -> tuple[Array, Array, Batch]:
    """f over the next `count` blocks, their number of instances, and the batch.

    Block b holds every `blocks`-th place of the order from b on, so sizes differ by one at most.
    """
    noise, dtype = stream(key, "noise", state.progress.steps), state.damping.dtype
    sample_size, whole = min(_SAMPLE, data.total // blocks), count == blocks

    def at(places: Array) -> Examples:
        return take(data, state.order.at[places].get(mode="fill", fill_value=-1))

    def add_block(block: Array, sums: tuple[Any, Array]) -> tuple[Any, Array]:
        rows = at(block + blocks * lax.iota(jnp.int32, -(-data.total // blocks)))
        found = value_and_gradient(objective, state.params, rows, noise)
        return optax.tree.add_scale(sums[0], rows.count.astype(dtype), found), sums[1] + rows.count

    def sample(part: Array) -> Examples:
        depth, block = jnp.divmod(part * sample_size + lax.iota(jnp.int32, sample_size), count)
        return at(state.block + block + blocks * depth)

    zeros = optax.tree.zeros_like((state.damping, state.params)), jnp.int32(0)
    sums, size = lax.fori_loop(state.block, state.block + count, add_block, zeros)
    f, gradient = optax.tree.scale(1 / size.astype(dtype), sums)
    parts = jnp.minimum(jnp.where(whole, data.total // sample_size, count), _MOST_PARTS)
    return f, size, Batch(gradient, whole, trust, sample, parts, noise)


def _refresh(objective: Objective, state: FastNewtonState, data: Examples, key: Array) -> tuple[Any, Any]:
    """The running mean of the factors and its eigenbasis, each renewed when due: often at first."""
    t = state.progress.steps

    def updated() -> factors.Factors:
        size = min(_FACTOR_SAMPLE, data.total)
        sample = take(data, state.order[(t * size + lax.iota(jnp.int32, size)) % data.total])
        new = factors.estimate(
            objective, state.params, sample, stream(key, "curvature", t), stream(key, "noise", t)
        )
        share = jnp.maximum(1 / _FACTOR_MEMORY, 2 / (2 + t / _FACTOR_PERIOD)).astype(state.damping.dtype)
        return optax.tree.add_scale(state.factors, share, optax.tree.sub(new, state.factors))

    early = t & (t - 1) == 0  # 0 and the powers of two
    slowdown = jnp.where(t < _SETTLED_STEP, jnp.int32(1), _SETTLED_SLOWDOWN)
    estimate = lax.cond(early | (t % (slowdown * _FACTOR_PERIOD) == 0), updated, lambda: state.factors)
    due = early | (t % (slowdown * _BASIS_PERIOD) == 0)
    return estimate, lax.cond(
        due, lambda: factors.decompose(data.execution.mesh, estimate), lambda: state.basis
    )
