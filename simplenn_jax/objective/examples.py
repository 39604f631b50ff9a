"""Training data laid out over devices, and samples drawn from it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding

from simplenn_jax.objective.execution import AXIS, SHARED, SPLIT, Execution, replicate


class Scaling(NamedTuple):
    """x / scale - mean, applied a chunk at a time so that 8-bit images stay 8-bit in memory."""

    scale: Any
    mean: Any


@dataclasses.dataclass(frozen=True, eq=False)
class HostRows:
    """Inputs that stay in the host's memory, from where compiled code fetches a chunk at a time."""

    array: np.ndarray

    def fetch(self, ids: Array) -> Array:
        dtype = jax.dtypes.canonicalize_dtype(self.array.dtype)
        rows = jax.ShapeDtypeStruct((len(ids), *self.array.shape[1:]), dtype)
        return jax.pure_callback(lambda i: self.array[np.asarray(i)].astype(dtype), rows, ids)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Examples:
    """Rows split evenly over the devices. Padding rows have id -1 and count for nothing.

    Attributes:
        x: Inputs; None when they are streamed from `host`.
        y: Class indices or float targets.
        ids: Each row's place in the whole data set, which its random draws depend on.
        count: The number of rows that are not padding.
        scaling: Applied to `x` as each chunk is loaded.
        total: The size l of the whole data set.
        execution: How sums over these rows are run.
    """

    x: Array | None
    y: Array
    ids: Array
    count: Array
    scaling: Scaling | None
    total: int = dataclasses.field(metadata={"static": True})
    execution: Execution = dataclasses.field(metadata={"static": True})
    host: HostRows | None = dataclasses.field(metadata={"static": True}, default=None)

    @property
    def specs(self) -> Any:
        rows: Any = SPLIT
        whole: Any = SHARED
        x, scaling = (None if self.x is None else rows), (None if self.scaling is None else whole)
        return dataclasses.replace(self, x=x, y=rows, ids=rows, count=whole, scaling=scaling)

    @property
    def instance(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype of one input."""
        rows: Any = self.x if self.host is None else self.host.array
        return jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)


def distribute(
    execution: Execution, x: Any, y: Any, scaling: Scaling | None = None, stream: bool = False
) -> Examples:
    """Place host arrays on the devices. A process reads only the rows of its own devices."""
    total, mesh = len(y), execution.mesh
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
    return Examples(
        None if stream else split(x), split(y), split(ids), count, scaling, total, execution, host
    )


def from_arrays(execution: Execution, x: Array, y: Array) -> Examples:
    """`distribute` for use inside compiled code."""
    total, extra = len(y), -len(y) % execution.mesh.size
    x, y = (jnp.pad(a, [(0, extra)] + [(0, 0)] * (a.ndim - 1), "edge") for a in (x, y))
    ids = jnp.pad(jnp.arange(total, dtype=jnp.int32), (0, extra), constant_values=-1)
    return Examples(x, y, ids, jnp.int32(total), None, total, execution)


def take(data: Examples, ids: Array) -> Examples:
    """The rows `ids` of the whole data set, split evenly again. An id of -1 gives padding."""
    mesh = data.execution.mesh
    ids = jnp.pad(ids.astype(jnp.int32), (0, -len(ids) % mesh.size), constant_values=-1)

    def exchange(rows: Array, ids: Array) -> Array:
        place = jnp.maximum(ids, 0) - lax.axis_index(AXIS) * len(rows)
        mine = ((place >= 0) & (place < len(rows))).reshape(-1, *[1] * (rows.ndim - 1))
        found = jnp.where(mine, jnp.take(rows, place, axis=0, mode="clip"), jnp.zeros((), rows.dtype))
        # Exactly one device owns each row, so the sum is that row.
        summable = found.astype(jnp.uint8) if found.dtype == bool else found
        return lax.psum_scatter(summable, AXIS, tiled=True).astype(rows.dtype)

    def local(arrays: Any, ids: Array, split_ids: Array) -> Any:
        return jax.tree.map(lambda rows: exchange(rows, ids), arrays), split_ids

    with jax.named_scope("subsample"):
        gather = jax.shard_map(
            local, mesh=mesh, in_specs=(SPLIT, SHARED, SPLIT), out_specs=SPLIT, check_vma=False
        )
        (x, y), split_ids = gather((data.x, data.y), ids, ids)
    return dataclasses.replace(data, x=x, y=y, ids=split_ids, count=jnp.sum(ids >= 0, dtype=jnp.int32))
