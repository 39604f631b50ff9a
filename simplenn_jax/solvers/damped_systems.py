"""The system (H + damping D^2) s = -g of a Levenberg-Marquardt step, in the space in which it is solved.

H is the Gauss-Newton matrix with the regulariser's curvature, and D is a diagonal matrix of scales. D is the
identity wherever there is a regulariser.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding

from simplenn_jax.base.trees import PyTree
from simplenn_jax.curvature import dense
from simplenn_jax.curvature.jacobian import Coordinates, times_root, times_root_transposed
from simplenn_jax.curvature.products import linearise_chunk, times_hessian
from simplenn_jax.kernels.symmetric import cholesky, solved
from simplenn_jax.objective.chunks import Chunk, over_chunks
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.execution import SHARED
from simplenn_jax.objective.objective import Objective, class_weight, model_of, plain_loss, preparation
from simplenn_jax.objective.values import (
    penalty,
    penalty_gradient,
    summed_loss,
    value_and_gradient,
    weight_decay,
)
from simplenn_jax.solvers.geodesic import Bend

# From the diagonal of G, if it is known yet, to the diagonal of D^2.
Metric = Callable[[Array | None], Array]


@dataclasses.dataclass(frozen=True)
class Point:
    """The objective near `params`. Steps are vectors of the weights."""

    objective: Objective
    params: PyTree
    axes: Coordinates
    data: Examples
    noise: Array

    @property
    def decay(self) -> Array:
        return weight_decay(self.objective, self.data, self.params)

    def slope(self) -> tuple[Array, Array]:
        f, gradient = value_and_gradient(self.objective, self.params, self.data, self.noise)
        return f, self.axes.vector(gradient)

    def moved(self, step: Array) -> PyTree:
        return self.axes.into(self.params, self.axes.vector(self.params) + step)

    def linearised(
        self, work: Callable[..., tuple[PyTree, PyTree]], others: PyTree = (), stored: Array | None = None
    ) -> tuple[PyTree, PyTree]:
        """`over_chunks` of `work(chunk, z, push, pull, *others)`. The `others` are shaped like `params`."""
        prepare = preparation(self.objective)

        def on_chunk(shared: tuple[PyTree, ...], chunk: Chunk) -> tuple[PyTree, PyTree]:
            z, push = linearise_chunk(self.objective, shared[0], chunk)
            return work(chunk, z, push, lambda u: jax.linear_transpose(push, shared[0])(u)[0], *shared[1:])

        shared = [prepare(tree) for tree in (self.params, *others)]
        return over_chunks(self.objective, on_chunk, shared, self.data, self.noise, stored)

    def restored(self, pulled: PyTree) -> Array:
        """A sum of `pull`s, as a vector."""
        return self.axes.vector(jax.vjp(preparation(self.objective), self.params)[1](pulled)[0])

    def bent(self, step: Array, use: Callable[..., tuple[PyTree, PyTree]]) -> tuple[Array, PyTree, PyTree]:
        """f after `step`, and the sum and the rows of `use(chunk, z, pull, bend)`.

        `bend` is what the outputs gain beyond their linear change: to second order, half their acceleration.
        """

        def work(
            chunk: Chunk, z: Array, push: PyTree, pull: PyTree, moved: PyTree, direction: PyTree
        ) -> PyTree:
            new = model_of(self.objective).scores(moved, chunk.x, chunk.keys)
            term, kept = use(chunk, z, pull, new - z - push(direction))
            return (summed_loss(self.objective, new, chunk), term), kept

        moved = self.moved(step)
        with jax.named_scope("acceleration"):
            (loss, total), kept = self.linearised(work, (moved, self.axes.direction(self.params, step)))
        return loss + penalty(self.objective, self.data, moved), total, kept


class System(abc.ABC):
    matrix: Array
    diagonal: Array  # Of G.
    metric: Array  # The diagonal of D^2.

    @abc.abstractmethod
    def solve(self, damping: Array) -> tuple[Array, Bend]:
        """The step; and what gives, for a trial step, its f and the solution for its bend."""


class AmongWeights(System):
    """Exact. With `width`, exact among the steps within a random subspace of so many dimensions."""

    def __init__(self, point: Point, gradient: Array, metric: Metric, width: int | None, key: Array) -> None:
        self._point = point
        self._gradient = gradient
        self._basis = None
        if width is not None:
            self.metric = metric(None)
            self._basis = _sketch(self.metric, width, key)
        self.matrix, self.diagonal = dense.between_weights(
            point.objective, point.params, point.axes, point.data, point.noise, self._basis
        )
        if width is None:
            self.metric = metric(self.diagonal)

    def solve(self, damping: Array) -> tuple[Array, Bend]:
        point, basis = self._point, self._basis
        metric = self.metric if basis is None else jnp.ones_like(basis[0])
        factor = cholesky(self.matrix, point.decay + damping * metric)

        def against(slope: Array) -> Array:
            if basis is None:
                return -solved(factor, slope)
            return -(basis * solved(factor, dense.folded(slope, basis))[None]).ravel()[: len(slope)]

        def pulled_back(chunk: Chunk, z: Array, pull: PyTree, bend: Array) -> tuple[PyTree, None]:
            return pull(times_hessian(point.objective, z, chunk, bend)), None

        def bend(step: Array) -> tuple[Array, Array]:
            f, total, _ = point.bent(step, pulled_back)
            return f, against(point.restored(total))

        return against(self._gradient), bend


def _sketch(metric: Array, width: int, key: Array) -> Array:
    """A basis for `dense.folded`, of random signs, whose columns have length 1 under the metric."""
    spare = -len(metric) % width
    signs = jax.random.rademacher(key, metric.shape, jnp.int32).astype(metric.dtype)
    counts = jnp.pad(jnp.ones_like(metric), (0, spare)).reshape(-1, width).sum(0, keepdims=True)
    return jnp.pad(signs * lax.rsqrt(metric), (0, spare)).reshape(-1, width) * lax.rsqrt(counts)


class AmongResiduals(System):
    """Exact, by the identity (A'A + m D^2)^-1 A' = D^-2 A' (A D^-2 A' + m)^-1.

    The gradient is split as A' r + rest. Solving for the rest takes a difference, which loses digits under
    light damping. So with a loss of squares, only the regulariser's gradient is left in it.
    """

    def __init__(self, point: Point, gradient: Array, metric: Metric) -> None:
        objective, params, axes, data = point.objective, point.params, point.axes, point.data
        self._point = point
        self.metric = metric(None)
        self.matrix, self.diagonal = dense.between_residuals(
            objective, params, axes, data, point.noise, 1 / self.metric
        )
        is_squares = plain_loss(objective).is_squares
        self._rest = (
            axes.vector(penalty_gradient(objective, data, params)) if is_squares else gradient
        ) / self.metric

        def work(chunk: Chunk, z: Array, push: PyTree, _: PyTree, rest: PyTree) -> tuple[None, PyTree]:
            along = times_root_transposed(objective, z, chunk, push(rest))
            return None, (_residuals(objective, z, chunk) if is_squares else jnp.zeros_like(along), along)

        _, (self._residuals, self._rest_rows) = point.linearised(work, [axes.direction(params, self._rest)])

    def solve(self, damping: Array) -> tuple[Array, Bend]:
        point, shift = self._point, self._point.decay + damping
        factor = cholesky(self.matrix, jnp.full(len(self.matrix), shift))
        everywhere = NamedSharding(point.data.execution.mesh, SHARED)

        def pulled_back(chunk: Chunk, z: Array, _: PyTree, pull: PyTree) -> tuple[PyTree, None]:
            return pull(times_root(point.objective, z, chunk, chunk.stored).reshape(z.shape)), None

        @jax.jit
        def against(rows: Array) -> Array:
            factors = solved(factor, lax.with_sharding_constraint(rows, everywhere).ravel())
            factors = lax.with_sharding_constraint(factors.reshape(rows.shape), everywhere)
            return -point.restored(point.linearised(pulled_back, stored=factors)[0]) / self.metric

        def as_rows(chunk: Chunk, z: Array, _: PyTree, bend: Array) -> tuple[None, Array]:
            return None, times_root_transposed(point.objective, z, chunk, bend)

        def bend(step: Array) -> tuple[Array, Array]:
            f, _, rows = point.bent(step, as_rows)
            return f, against(rows)

        return against(self._residuals - self._rest_rows / shift) - self._rest / shift, bend


def _residuals(objective: Objective, z: Array, chunk: Chunk) -> Array:
    """The r with A' r = the gradient, for a loss of squares, whose R is sqrt(2) I."""

    def one(z: Array, y: PyTree) -> Array:
        slope = jax.grad(functools.partial(plain_loss(objective).value, smoothing=objective.smoothing))(z, y)
        return jnp.sqrt(class_weight(objective, y, z.dtype) / 2) * slope.ravel()

    return chunk.half_weighted(jax.vmap(one)(z, chunk.y))
