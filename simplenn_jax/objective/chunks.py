"""The one loop over chunks and devices. Values, gradients, products and factors all go through it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from simplenn_jax.base.backend import multiplying
from simplenn_jax.base.instances import with_floats_as
from simplenn_jax.base.trees import PyTree, Shape, dtype_of
from simplenn_jax.kernels.rewriting import rewritten
from simplenn_jax.kernels.symmetric import add_gram
from simplenn_jax.objective.augment import augmented
from simplenn_jax.objective.examples import Examples, in_groups, rows_of
from simplenn_jax.objective.execution import AXIS, SHARED, SPLIT
from simplenn_jax.objective.objective import Objective, is_random, model_of

# `rewritten` must see a chunk's operations. From JAX 0.11, `inline=True` waits until they are lowered.
_WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True  # pyright: ignore[reportAttributeAccessIssue]


class Chunk(NamedTuple):
    """A few instances as the model sees them."""

    x: PyTree  # Scaled and augmented.
    y: PyTree
    weight: Array  # The instance's own, or 1; and 0 for a row that must not count.
    ids: Array  # Places in the whole data set.
    keys: Array | None  # One per instance, in training.
    number: Array  # Its place among the chunks of its device.
    all_stored: PyTree = None  # What an earlier pass kept, stacked by chunk.

    def own(self, stacks: PyTree) -> PyTree:
        """A copy of this chunk's part."""
        return jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, self.number, keepdims=False), stacks)

    @property
    def stored(self) -> PyTree:
        return self.own(self.all_stored)

    def weighted(self, rows: Array) -> Array:
        chex.assert_equal_shape_prefix([rows, self.weight], 1)
        return rows * self.weight.reshape(-1, *[1] * (rows.ndim - 1))

    def half_weighted(self, rows: Array) -> Array:
        """For rows that will be multiplied by themselves."""
        return self._replace(weight=jnp.sqrt(self.weight)).weighted(rows)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gram:
    """As a term of `over_chunks`, it stands for rows' rows, which is added in place to the upper triangle."""

    rows: Array


def _is_gram(term: Any) -> bool:
    return isinstance(term, Gram)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Empty:
    """Stands for an array without entries, which would crash jaxlib 0.11 as an operand of `shard_map`."""

    shape: Shape
    dtype: Any


def _without_empties(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda a: a if np.size(a) else _Empty(a.shape, a.dtype), tree)


def _with_empties(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda a: jnp.zeros(a.shape, a.dtype) if isinstance(a, _Empty) else a,
        tree,
        is_leaf=lambda node: isinstance(node, _Empty),
    )


def instance_keys(key: Array, ids: Array) -> Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, rows_of(ids))


def _load(
    objective: Objective, data: Examples, number: Array, size: int, dtype: Any, key: Array | None
) -> Chunk:
    # The last chunk moves back to stay in bounds, and masks the rows that it sees again.
    first = number * size
    start = jnp.minimum(first, len(data.ids) - size)
    x, y, ids, own_weight = jax.tree.map(
        lambda a: lax.dynamic_slice_in_dim(a, start, size), (data.x, data.y, data.ids, data.weights)
    )
    weight = ((ids >= 0) & (start + jnp.arange(size, dtype=jnp.int32) >= first)).astype(dtype)
    if own_weight is not None:
        weight *= own_weight.astype(dtype)
    if data.host is not None:
        x = data.host.fetch(rows_of(ids))
    x = model_of(objective).as_inputs(x, dtype)
    y = with_floats_as(y, dtype)
    if data.scaling is not None:
        x = x / data.scaling.scale - data.scaling.mean[None]
    keys = None if key is None else instance_keys(key, ids)
    if keys is not None and objective.augment is not None:
        x, y = augmented(objective.augment, keys, x, y, rows_of(ids), data.epoch)
        # Splitting a key gives the keys that folding small numbers into it would, as dropout does.
        keys = jax.vmap(jax.random.fold_in, (0, None))(keys, np.uint32(2**31))
    return Chunk(x, y, weight, ids, keys, number)


def _zero(term: Any) -> tuple[Array, Array | None]:
    if isinstance(term, Gram):
        return jnp.zeros((term.rows.shape[1],) * 2, term.rows.dtype), None
    return jnp.zeros_like(term), jnp.zeros_like(term) if term.ndim == 0 else None


def _add(total: Array, lost: Array | None, term: Array | Gram) -> tuple[Array, Array | None]:
    """Scalars get Kahan's compensation: the line search compares sums that differ in their last digits."""
    if isinstance(term, Gram):
        return add_gram(total, term.rows), None
    if lost is None:
        return total + term, None
    corrected = term - lost
    new = total + corrected
    return new, jnp.where(jnp.isfinite(new), (new - total) - corrected, 0)


def over_chunks(
    objective: Objective,
    work: Callable[[PyTree, Chunk], tuple[PyTree, PyTree]],
    shared: PyTree,
    data: Examples,
    key: Array | None = None,
    stored: PyTree = None,
) -> tuple[PyTree, PyTree]:
    """Run `work(shared, chunk) -> (term, kept)` on every chunk of every device.

    Computation is in the dtype of the first leaf of `shared`. `key` turns on all that is random.

    Returns:
        The sum of the terms divided by the number of instances; and `kept`, stacked by chunk and left
        on its device. Pass that as `stored` to find each chunk's part in `chunk.stored`.
    """
    dtype, group = dtype_of(shared), model_of(objective).group
    if key is not None and group > 1:
        data = in_groups(data, group, key)

    def on_device(shared: PyTree, data: Examples, key: Array | None, stored: PyTree) -> tuple[PyTree, PyTree]:
        shared, stored = _with_empties((shared, stored))
        size = min(data.execution.chunk, len(data.ids))

        # The shapes below and the loop share one trace.
        @functools.partial(jax.jit, inline=_WHILE_TRACING)
        def one(number: Array) -> tuple[PyTree, PyTree]:
            with jax.named_scope("load_chunk"):
                chunk = _load(objective, data, number, size, dtype, key)
            with multiplying(objective.bfloat16):
                return work(shared, chunk._replace(all_stored=stored))

        numbers = jnp.arange(-(-len(data.ids) // size), dtype=jnp.int32)
        example = numbers[0]
        terms, tree = jax.tree.flatten(jax.eval_shape(one, example)[0], _is_gram)
        body = rewritten(one, example, repeats=len(numbers) > 1)

        def step(sums: list[Any], number: Array) -> tuple[list[Any], PyTree]:
            term, kept = body(number)
            return [
                _add(total, lost, new)
                for (total, lost), new in zip(sums, jax.tree.leaves(term, _is_gram), strict=True)
            ], kept

        sums, kept = lax.scan(step, list(map(_zero, terms)), numbers)
        with jax.named_scope("all_reduce"):
            totals = lax.psum([total for total, _ in sums], AXIS)
            means = tree.unflatten([total / data.count.astype(dtype) for total in totals])
        return means, _without_empties(kept)

    run = jax.shard_map(
        on_device,
        mesh=data.execution.mesh,
        in_specs=(SHARED, data.specs, SHARED, SPLIT),
        out_specs=(SHARED, SPLIT),
        check_vma=False,  # With it, every chunk's gradient would be summed over devices by itself.
    )
    return run(_without_empties(shared), data, key if is_random(objective) else None, stored)
