"""Kronecker factors of the Gauss-Newton matrix, and the preconditioner made from them.

A layer that multiplies rows a by a matrix has the block E[a a'] (x) E[g g'], where g is the derivative
of u.z by the product and E[u u'] = B (Martens and Grosse, 2015; Grosse and Martens, 2016). Other
weights, and every weight of a model whose layers are unknown, get an estimate of the diagonal.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.network.layer import PyTree, Weights
from simplenn_jax.network.network import Network
from simplenn_jax.objective.chunks import Chunk, instance_keys, over_chunks
from simplenn_jax.objective.eigh import eigh
from simplenn_jax.objective.examples import SHARED, Examples
from simplenn_jax.objective.losses import hessian_sample
from simplenn_jax.objective.objective import AXIS, Objective, loss_of, mesh_of, outputs, prepared_weights
from simplenn_jax.objective.sites import Seen, Site, by_site, find_sites, like, output_taps, probe

# A side wider than FULL_WIDTH keeps only diagonal blocks of about BLOCK_WIDTH. Its memory and its
# eigendecomposition then grow with the width, and not with its square and cube.
FULL_WIDTH = 1024
BLOCK_WIDTH = 128
# Neighbouring patches say much the same, so the input factor takes about this many an image.
_PATCHES = 32


class Kronecker(NamedTuple):
    """One layer's two sides, each (blocks, width, width). The last input stands for the bias."""

    inputs: Any
    outputs: Any


class Eigen(NamedTuple):
    values: Array
    vectors: Array


def side_blocks(size: int) -> tuple[int, int]:
    """The number of a side's diagonal blocks, and their width."""
    blocks = 1 if size <= FULL_WIDTH else -(-size // BLOCK_WIDTH)
    return blocks, -(-size // blocks)


def _blocked(rows: Array, blocks: int, width: int) -> Array:
    return jnp.pad(rows, [(0, 0), (0, blocks * width - rows.shape[1])]).reshape(-1, blocks, width)


def _gram(rows: Array) -> Array:
    blocked = _blocked(rows.reshape(-1, rows.shape[-1]), *side_blocks(rows.shape[-1]))
    return jnp.einsum("rbi,rbj->bij", blocked, blocked)


def _site_factors(site: Site, weights: Weights, seen: Seen, cotangent: Array, chunk: Chunk) -> PyTree:
    rows = site.layer.kronecker_inputs(seen.x)
    if rows is None:
        pull = jax.vjp(lambda w: site.layer.linear(w, *seen)[0], weights)[1]
        return jax.tree.map(jnp.square, pull(cotangent)[0])
    rows = rows[:, :: (rows.shape[1] // _PATCHES) | 1]
    rows = chunk.weighted(jnp.pad(rows, [(0, 0), (0, 0), (0, 1)], constant_values=1))
    return Kronecker(
        _gram(rows) / rows.shape[1], _gram(site.layer.kronecker_outputs(cotangent, seen.winners))
    )


def estimate(
    objective: Objective, params: PyTree, data: Examples, key: Array, noise: Array | None
) -> list[Any]:
    """The factors over `data`, an entry a weighted layer. `key` draws u; `noise` is for dropout."""
    net = objective.model

    def work(shared: tuple[PyTree, Array], chunk: Chunk) -> tuple[PyTree, None]:
        prepared, key = shared

        def draw(z: Array) -> Array:
            sample = jax.vmap(lambda z, y, key: hessian_sample(loss_of(objective), z, y, key))
            return chunk.weighted(sample(z, chunk.y, instance_keys(key, chunk.ids)))

        if not isinstance(net, Network):

            def squared_gradient(x: Array, u: Array) -> PyTree:
                return jax.tree.map(jnp.square, jax.vjp(lambda p: net(p, x[None])[0], prepared)[1](u)[0])

            squares = jax.vmap(squared_gradient)(chunk.x, draw(outputs(objective, prepared, chunk.x)))
            return [jax.tree.map(lambda leaf: leaf.sum(0), squares)], None
        sites = find_sites(net, params)
        z, pull, seen = probe(net, prepared, chunk.x, chunk.keys, output_taps(sites))
        with jax.named_scope("JTv"):
            cotangents = pull(draw(z))
        parts = zip(sites, by_site(prepared), seen, cotangents, strict=True)
        return [jax.named_call(_site_factors, name=part[0].scope)(*part, chunk) for part in parts], None

    with jax.named_scope("factors"):
        return over_chunks(objective, work, (prepared_weights(objective, params), key), data, noise)[0]


def decompose(objective: Objective, factors: list[Any]) -> list[Any]:
    """Replace each side by its eigendecomposition. The devices share the work."""
    mesh = mesh_of(objective)
    sides = [side for layer in factors if isinstance(layer, Kronecker) for side in layer]
    load, owners = [0] * mesh.size, {}
    for index in sorted(range(len(sides)), key=lambda i: -sides[i].size * sides[i].shape[-1]):
        owners[index] = load.index(min(load))
        load[owners[index]] += sides[index].size * sides[index].shape[-1]

    def own(side: Array) -> Eigen:
        # A dead unit's row of zeros can stall the iteration; a shift moves no eigenvector.
        shift = 1e-6 * jnp.abs(side).max() + jnp.finfo(side.dtype).tiny
        values, vectors = jax.vmap(eigh)(side + shift * jnp.eye(side.shape[-1], dtype=side.dtype)[None])
        return Eigen(jnp.maximum(values - shift, 0), vectors)

    def skip(side: Array) -> Eigen:
        return Eigen(jnp.zeros_like(side[..., 0]), jnp.zeros_like(side))

    def on_device(sides: list[Array]) -> list[Eigen]:
        me = lax.axis_index(AXIS)
        return lax.psum([lax.cond(me == owners[i], own, skip, side) for i, side in enumerate(sides)], AXIS)

    with jax.named_scope("eigh"):
        done = iter(
            jax.shard_map(on_device, mesh=mesh, in_specs=SHARED, out_specs=SHARED, check_vma=False)(sides)
        )
    return [Kronecker(next(done), next(done)) if isinstance(f, Kronecker) else f for f in factors]


def _rotate(matrix: Array, side: Eigen, pattern: str) -> Array:
    return jnp.einsum(pattern, _blocked(matrix, *side.values.shape), side.vectors).reshape(len(matrix), -1)


def _solve(layer: Any, v: PyTree, damping: Array) -> PyTree:
    if not isinstance(layer, Kronecker):
        return jax.tree.map(lambda diagonal, leaf: leaf / (diagonal + damping), layer, v)
    matrix = jnp.concatenate([v.kernel.reshape(-1, len(v.bias)), v.bias[None]])
    rows, columns = matrix.shape
    rotated = _rotate(_rotate(matrix.T, layer.inputs, "rbi,bij->rbj").T, layer.outputs, "rbi,bij->rbj")
    rotated /= jnp.outer(layer.inputs.values, layer.outputs.values) + damping
    matrix = _rotate(_rotate(rotated, layer.outputs, "rbj,bij->rbi").T, layer.inputs, "rbj,bij->rbi").T
    return Weights(matrix[: rows - 1, :columns].reshape(v.kernel.shape), matrix[rows - 1, :columns])


def precondition(objective: Objective, decomposed: list[Any], v: PyTree, damping: Array) -> PyTree:
    """(factors + damping I)^-1 v."""
    with jax.named_scope("precondition"):
        if not isinstance(objective.model, Network):
            return _solve(decomposed[0], v, damping)
        return like(
            v, [_solve(layer, part, damping) for layer, part in zip(decomposed, by_site(v), strict=True)]
        )
