"""Training data laid out over devices, and samples drawn from it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding

from simplenn_jax.base.instances import instance_of, length
from simplenn_jax.base.mapped import gathered
from simplenn_jax.base.trees import PyTree
from simplenn_jax.objective.execution import AXIS, SHARED, SPLIT, Execution, replicate


class Scaling(NamedTuple):
    """x / scale - mean, applied a chunk at a time so that 8-bit images stay 8-bit in memory."""

    scale: Any
    mean: Any


@dataclasses.dataclass(frozen=True, eq=False)
class HostRows:
    """Inputs that stay in the host's memory, from where compiled code fetches a chunk at a time."""

    array: PyTree

    def fetch(self, ids: Array) -> PyTree:
        def from_array(array: np.ndarray) -> Array:
            dtype = jax.dtypes.canonicalize_dtype(array.dtype)
            rows = jax.ShapeDtypeStruct((len(ids), *array.shape[1:]), dtype)
            return jax.pure_callback(
                lambda i: gathered(array, np.asarray(i)).astype(dtype, copy=False), rows, ids
            )

        return jax.tree.map(from_array, self.array)


class Instances(NamedTuple):
    """Instances as a user gives them."""

    x: PyTree
    y: PyTree
    weights: Any = None  # A number for each, with a mean of 1.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Examples:
    """Rows split evenly over the devices. A negative id marks padding: a copy of row -1 - id.

    Attributes:
        x: Inputs; None when they are streamed from `host`.
        y: Class indices, float targets, or None. Both may be pytrees.
        ids: Each row's place in the whole data set, which its random draws depend on.
        count: The number of rows that are not padding.
        scaling: Applied to `x` as each chunk is loaded.
        total: The size l of the whole data set.
        execution: How sums over these rows are run.
        group: The size of the groups that the rows form as they stand.
        whole: Whether each row is at the place of its id.
        epoch: The epoch that the rows were drawn for, if any.
        weights: A factor on each row's loss, if there are any.
    """

    x: PyTree
    y: PyTree
    ids: Array
    count: Array
    scaling: Scaling | None
    total: int = dataclasses.field(metadata={"static": True})
    execution: Execution = dataclasses.field(metadata={"static": True})
    host: HostRows | None = dataclasses.field(metadata={"static": True}, default=None)
    group: int = dataclasses.field(metadata={"static": True}, default=1)
    whole: bool = dataclasses.field(metadata={"static": True}, default=True)
    epoch: Array | None = None
    weights: Array | None = None

    @property
    def specs(self) -> Any:
        rows: Any = SPLIT
        whole: Any = SHARED
        return dataclasses.replace(
            self, x=rows, y=rows, ids=rows, weights=rows, count=whole, scaling=whole, epoch=whole
        )

    @property
    def instance(self) -> PyTree:
        """The shapes and dtypes of one input."""
        return instance_of(self.x if self.host is None else self.host.array)


def distribute(
    execution: Execution,
    x: PyTree,
    y: PyTree,
    weights: Any = None,
    *,
    scaling: Scaling | None = None,
    stream: bool = False,
) -> Examples:
    """Place host arrays on the devices. A process reads only the rows of its own devices."""
    total, mesh = length(x), execution.mesh
    padded = total + -total % mesh.size

    def split(array: Any) -> Array:
        def share(index: Any) -> np.ndarray:
            start, stop, _ = index[0].indices(padded)
            # Padding repeats real rows, because a model may give NaN on zeros.
            return np.asarray(
                array[start:stop] if stop <= len(array) else array[np.arange(start, stop) % total]
            )

        return jax.make_array_from_callback((padded, *array.shape[1:]), NamedSharding(mesh, SPLIT), share)

    ids = np.arange(padded, dtype=np.int32)
    ids[total:] = -1
    count, scaling = replicate(mesh, (np.int32(total), scaling))
    host = HostRows(x) if stream else None
    x, y, ids, weights = jax.tree.map(split, (None if stream else x, y, ids, weights))
    return Examples(x, y, ids, count, scaling, total, execution, host, weights=weights)


def from_arrays(execution: Execution, x: PyTree, y: PyTree, weights: Array | None = None) -> Examples:
    """`distribute` for use inside compiled code."""
    total, extra = length(x), -length(x) % execution.mesh.size
    x, y, weights = jax.tree.map(
        lambda a: jnp.pad(a, [(0, extra)] + [(0, 0)] * (a.ndim - 1), "edge"), (x, y, weights)
    )
    ids = jnp.pad(jnp.arange(total, dtype=jnp.int32), (0, extra), constant_values=-1)
    return Examples(x, y, ids, jnp.int32(total), None, total, execution, weights=weights)


def rows_of(ids: Array) -> Array:
    """The instance that each id, padding's too, stands for."""
    return jnp.where(ids < 0, -1 - ids, ids)


def take(data: Examples, places: Array, group: int = 1) -> Examples:
    """The rows at `places` of `data`, split evenly again. A place of -1 gives padding.

    With a `group`, places must be in random order, with any -1 last. The first rows fill the last group.
    """
    mesh, size = data.execution.mesh, len(places)
    places = jnp.pad(places.astype(jnp.int32), (0, -size % (mesh.size * group)), constant_values=-1)
    # Left to itself, XLA would split the work on these few numbers, and pay for it in messages.
    places = lax.with_sharding_constraint(places, NamedSharding(mesh, SHARED))
    counted = places >= 0
    if group > 1:
        places = places[
            jnp.arange(len(places), dtype=jnp.int32) % jnp.maximum(counted.sum(dtype=jnp.int32), 1)
        ]
    places = jnp.maximum(places, 0)

    def exchange(rows: Array, places: Array) -> Array:
        place = places - lax.axis_index(AXIS) * len(rows)
        mine = ((place >= 0) & (place < len(rows))).reshape(-1, *[1] * (rows.ndim - 1))
        found = jnp.where(mine, jnp.take(rows, place, axis=0, mode="clip"), jnp.zeros((), rows.dtype))
        # Exactly one device owns each row, so the sum is that row.
        summable = found.astype(jnp.uint8) if found.dtype == bool else found
        return lax.psum_scatter(summable, AXIS, tiled=True).astype(rows.dtype)

    def local(arrays: Any, places: Array) -> Any:
        return jax.tree.map(lambda rows: exchange(rows, places), arrays)

    with jax.named_scope("subsample"):
        gather = jax.shard_map(local, mesh=mesh, in_specs=(SPLIT, SHARED), out_specs=SPLIT, check_vma=False)
        x, y, weights, ids = gather((data.x, data.y, data.weights, None if data.whole else data.ids), places)
        ids = places if ids is None else ids
        ids = lax.with_sharding_constraint(
            jnp.where(counted, ids, -1 - rows_of(ids)), NamedSharding(mesh, SHARED)
        )
    count = jnp.sum(ids >= 0, dtype=jnp.int32)
    return dataclasses.replace(
        data, x=x, y=y, weights=weights, ids=ids, count=count, group=group, whole=False
    )


def evenly(data: Examples, most: int) -> Examples:
    """The whole data set, or `most` rows from all over it: one from each of so many equal stretches."""
    if data.total <= most:
        return data
    edges = np.linspace(0, data.total, most + 1).astype(np.int32)
    # Not the first of each stretch, because classes may take turns. RandomState's stream never changes.
    return take(data, jnp.asarray(np.random.RandomState(0).randint(edges[:-1], edges[1:]), jnp.int32))


def spread(batch: Examples, most: int) -> Examples:
    """A batch, or at most `most` of its rows at equal steps."""
    rows = len(batch.ids)
    if rows <= most:
        return batch
    places = jnp.arange(most, dtype=jnp.int32) * rows // most
    return take(batch, jnp.where(batch.ids[places] < 0, -1, places))


def in_groups(data: Examples, group: int, key: Array) -> Examples:
    """The same instances, in groups whose members depend on the key and their ids alone."""
    if data.group == group:
        return data
    key = jax.random.fold_in(key, 2**31)  # Above every id.
    draws = jax.vmap(lambda row: jax.random.bits(jax.random.fold_in(key, row), (), jnp.uint32))(
        rows_of(data.ids)
    )
    order = jnp.lexsort((data.ids, draws, data.ids < 0))
    return take(data, jnp.where(data.ids[order] < 0, -1, order), group)
