"""The Gauss-Newton matrix A'A / l and its twin A A' / l, exactly. Both hold only their upper triangles."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.base.instances import rows_at
from simplenn_jax.base.trees import PyTree
from simplenn_jax.curvature.jacobian import Coordinates, rows_of_chunk
from simplenn_jax.kernels.symmetric import row_products
from simplenn_jax.objective.chunks import Chunk, Gram, over_chunks
from simplenn_jax.objective.examples import Examples, in_groups
from simplenn_jax.objective.execution import AXIS, SHARED
from simplenn_jax.objective.objective import Objective, model_of

# The rows of a chunk have at most about so many entries.
CHUNK_ENTRIES = 2**22
_MOST_UNROLLED = 32


def instances_at_once(chunk: int, outputs: int, weights: int, group: int) -> int:
    return max(min(chunk, CHUNK_ENTRIES // (outputs * weights)) // group, 1) * group


def in_even_chunks(
    objective: Objective, data: Examples, key: Array | None, outputs: int, weights: int
) -> Examples:
    """The same instances, in chunks whose rows are not too many, and of which the last repeats few."""
    group = model_of(objective).group
    if key is not None and group > 1:
        data = in_groups(data, group, key)
    groups = -(-len(data.ids) // (data.execution.mesh.size * group))
    chunks = -(-groups * group // instances_at_once(data.execution.chunk, outputs, weights, group))
    return dataclasses.replace(data, execution=data.execution._replace(chunk=-(-groups // chunks) * group))


def folded(rows: Array, basis: Array) -> Array:
    """rows S, where column j of S has the entries basis[:, j] at the places j, j + its width, and so on."""
    padding = [(0, 0)] * (rows.ndim - 1) + [(0, basis.size - rows.shape[-1])]
    stacked = jnp.pad(rows, padding).reshape(*rows.shape[:-1], *basis.shape)
    products = stacked * jnp.broadcast_to(basis, stacked.shape)
    if len(basis) > _MOST_UNROLLED:
        return products.sum(-2)
    return functools.reduce(lax.add, jnp.unstack(products, axis=-2))  # XLA's own sum is four times slower.


def between_weights(
    objective: Objective,
    params: PyTree,
    axes: Coordinates,
    data: Examples,
    key: Array | None,
    basis: Array | None = None,
) -> tuple[Array, Array]:
    """G, or S'GS for the S of `folded`; and the diagonal of G."""

    def work(shared: tuple[PyTree, Array | None], chunk: Chunk) -> tuple[PyTree, None]:
        params, basis = shared
        rows = rows_of_chunk(objective, params, axes, chunk)
        if basis is None:
            return (Gram(rows), None), None
        with jax.named_scope("sketch"):
            return (Gram(folded(rows, basis)), jnp.sum(rows**2, 0)), None

    (matrix, diagonal), _ = over_chunks(objective, work, (params, basis), data, key)
    return matrix, jnp.diagonal(matrix) if basis is None else diagonal


def diagonal_of(
    objective: Objective, params: PyTree, axes: Coordinates, data: Examples, key: Array | None
) -> Array:
    def work(params: PyTree, chunk: Chunk) -> tuple[Array, None]:
        return jnp.sum(rows_of_chunk(objective, params, axes, chunk) ** 2, 0), None

    return over_chunks(objective, work, params, data, key)[0]


def loaded_chunks(objective: Objective, params: PyTree, data: Examples, key: Array | None) -> Chunk:
    """All of them, stacked."""
    return over_chunks(objective, lambda _, chunk: (None, chunk), params, data, key)[1]


def _all_products(
    rows: Callable[[Array], Array], chunks: int, metric: Array, devices: int
) -> tuple[Array, Array]:
    """This device's share of the blocks, which it takes in turn with the others, and of the diagonal."""
    size, device = jax.eval_shape(rows, jnp.int32(0)).shape[0], lax.axis_index(AXIS)

    def strip(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        left, first = rows(i), i + (device - i) % devices
        scaled = left * metric[None]

        def block(turn: Array, matrix: Array) -> Array:
            j = first + turn * devices
            return lax.dynamic_update_slice(matrix, row_products(scaled, rows(j)), (i * size, j * size))

        matrix = lax.fori_loop(jnp.int32(0), (chunks - first + devices - 1) // devices, block, sums[0])
        return matrix, sums[1] + jnp.sum(left**2, 0) / devices

    zeros = jnp.zeros((chunks * size,) * 2, metric.dtype), jnp.zeros_like(metric)
    return lax.fori_loop(jnp.int32(0), jnp.int32(chunks), strip, zeros)


def between_residuals(
    objective: Objective, params: PyTree, axes: Coordinates, data: Examples, key: Array | None, metric: Array
) -> tuple[Array, Array]:
    """A diag(metric) A' / l, and the diagonal of G.

    Its rows are in the order in which `over_chunks` keeps them. It computes each chunk's rows again for each
    other chunk, which costs less than their product does.
    """
    chunks = loaded_chunks(objective, params, data, key)
    mesh = data.execution.mesh

    def on_device(params: PyTree, chunks: Chunk, metric: Array) -> tuple[Array, Array]:
        rows = jax.jit(lambda number: rows_of_chunk(objective, params, axes, rows_at(chunks, number)))
        return lax.psum(_all_products(rows, len(chunks.ids), metric, mesh.size), AXIS)

    run = jax.shard_map(on_device, mesh=mesh, in_specs=SHARED, out_specs=SHARED, check_vma=False)
    matrix, diagonal = run(params, chunks, metric)
    count = data.count.astype(matrix.dtype)
    return matrix / count, diagonal / count
