"""Kronecker factors of the Gauss-Newton matrix, and the preconditioner made from them.

A layer that multiplies rows a by a matrix has the block E[a a'] (x) E[g g'], where g is the derivative
of u.z by the product and E[u u'] = B (Martens and Grosse, 2015; Grosse and Martens, 2016). Other
weights get an estimate of the diagonal.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from simplenn_jax.base.trees import PyTree, by_path, replaced
from simplenn_jax.curvature.probe import SiteInput, by_instance, probe
from simplenn_jax.kernels.eigh import eigh
from simplenn_jax.models.protocol import Layout
from simplenn_jax.models.sites import Site, anatomy
from simplenn_jax.objective.chunks import Chunk, instance_keys, over_chunks
from simplenn_jax.objective.examples import Examples
from simplenn_jax.objective.execution import shared_out
from simplenn_jax.objective.objective import Objective, class_weight, model_of, plain_loss, preparation

# A side wider than FULL_WIDTH keeps only diagonal blocks of about BLOCK_WIDTH. Its memory and its
# eigendecomposition then grow with the width, and not with its square and cube.
FULL_WIDTH = 1024
BLOCK_WIDTH = 128
# Neighbouring patches say much the same, so the input factor draws this many per image.
_PATCHES = 32


class Block(NamedTuple):
    """The weights that one pair of factors covers, by key path."""

    matrix: str
    layout: Layout
    bias: str | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Kronecker:
    """One matrix's two sides, each (blocks, width, width) or its `Eigen`."""

    inputs: Any  # With a bias, the last input stands for it.
    outputs: Any
    block: Block = dataclasses.field(metadata={"static": True})


# By key path: a matrix's `Kronecker`, which covers its bias too, or a weight's diagonal.
Factors = dict[str, Any]


class Eigen(NamedTuple):
    values: Array
    vectors: Array


def side_blocks(size: int, widest: int | None = None) -> tuple[int, int]:
    """The number of a side's diagonal blocks, and their width."""
    blocks = 1 if size <= (widest or FULL_WIDTH) else -(-size // BLOCK_WIDTH)
    return blocks, -(-size // blocks)


def _blocked(rows: Array, blocks: int, width: int) -> Array:
    return jnp.pad(rows, [(0, 0), (0, blocks * width - rows.shape[1])]).reshape(-1, blocks, width)


def _gram(rows: Array, widest: int | None, groups: int = 1) -> Array:
    width = rows.shape[-1]
    blocked = _blocked(
        rows.reshape(-1, width), *((groups, width // groups) if groups > 1 else side_blocks(width, widest))
    )
    return jnp.einsum("rbi,rbj->bij", blocked, blocked)


def block_of(site: Site, leaves: Mapping[str, Any]) -> Block | None:
    """None unless the site's weights are a matrix with `kronecker_inputs`, and at most its bias."""
    matrix, *rest = sorted(site.roles, key=lambda path: isinstance(site.roles[path], str))
    layout, x = site.roles[matrix], jax.ShapeDtypeStruct((1, *site.input_shape), leaves[matrix].dtype)
    if not isinstance(layout, Layout) or jax.eval_shape(site.operation.kronecker_inputs, x) is None:
        return None
    fits = [(site.roles[path], leaves[path].size) for path in rest] in ([], [("bias", layout.fan_out)])
    return Block(matrix, layout, next(iter(rest), None)) if fits else None


def _diagonal(site: Site, leaves: Factors, given: SiteInput, cotangents: Array) -> Factors:
    def squares(x: Array, winners: Array | None, cotangents: Array) -> PyTree:
        def output(weights: PyTree) -> Array:
            prepared = site.operation.prepare(weights, site.input_shape)
            return site.operation.linear(prepared, x[None], None if winners is None else winners[None])[0][0]

        return jax.tree.map(jnp.square, jax.vmap(jax.vjp(output, site.weights(leaves))[1])(cotangents))

    found = jax.tree.leaves(jax.vmap(squares, (0, 0, 1))(*given, cotangents))
    return {path: each.sum((0, 1)) for path, each in zip(jax.tree.leaves(site.paths), found, strict=True)}


def _site_factors(
    site: Site,
    leaves: Factors,
    given: SiteInput,
    cotangents: Array,
    chunk: Chunk,
    keys: Array,
    widest: int | None,
) -> Factors:
    """`cotangents` has a leading axis over the probes."""
    operation, block = site.operation, block_of(site, leaves)
    if block is None:
        return _diagonal(site, leaves, given, cotangents)
    rows: Any = operation.kronecker_inputs(given.x)
    outputs = jax.vmap(operation.kronecker_outputs, (0, None))(cotangents, given.winners)
    chex.assert_size(leaves[block.matrix], rows.shape[-1] * outputs.shape[-1])
    if rows.shape[1] > _PATCHES:
        places = jax.vmap(lambda key: jax.random.randint(key, (_PATCHES,), 0, rows.shape[1], jnp.int32))(keys)
        rows = jnp.take_along_axis(rows, places[..., None], 1)
    rows = chunk.half_weighted(jnp.pad(rows, [(0, 0), (0, 0), (0, int(bool(block.bias)))], constant_values=1))
    sides = _gram(rows, widest) / rows.shape[1], _gram(outputs, widest, operation.kronecker_groups)
    return {block.matrix: Kronecker(*sides, block)}


def _probes(objective: Objective, z: Array, chunk: Chunk, key: Array, exact: bool) -> Array:
    """(probes, n, *outputs), whose outer products add up to each instance's B, or do so on average."""
    loss = plain_loss(objective)

    def one(z: Array, y: Array, key: Array) -> Array:
        units = jnp.eye(z.size, dtype=z.dtype).reshape(-1, *z.shape) if exact else None
        u = (
            loss.hessian_sample(z, y, key)[None]
            if units is None
            else jax.vmap(lambda e: loss.hessian_root(z, y, e))(units)
        )
        return jnp.sqrt(class_weight(objective, y, z.dtype)) * u

    return chunk.half_weighted(jax.vmap(one)(z, chunk.y, instance_keys(key, chunk.ids))).swapaxes(0, 1)


def _pooled(uses: list[Any]) -> Any:
    """One weight's factors from those of its uses, which are further positions if like the first."""
    alike = [use for use in uses if jax.tree.structure(use) == jax.tree.structure(uses[0])]
    total = jax.tree.map(lambda *leaves: sum(leaves[1:], leaves[0]), *alike)
    return (
        dataclasses.replace(total, inputs=total.inputs / len(alike))
        if isinstance(total, Kronecker)
        else total
    )


def estimate(
    objective: Objective,
    params: PyTree,
    data: Examples,
    key: Array,
    noise: Array | None,
    *,
    exact: bool = False,
    widest: int | None = None,
) -> Factors:
    """The factors over `data`. `key` draws u, unless `exact` takes one per output; `noise` is for dropout."""
    model = model_of(objective)
    sites, others, *_ = anatomy(model, params, data.instance)

    def work(shared: tuple[PyTree, PyTree, Array], chunk: Chunk) -> tuple[Factors, None]:
        params, prepared, key = shared
        z, pull, inputs = probe(model, prepared, chunk, sites, {})
        u = _probes(objective, z, chunk, key, exact)
        with jax.named_scope("JTv"):
            cotangents, gradients = (
                jax.lax.map(pull, u),
                by_instance(model, params, others, chunk, u.swapaxes(0, 1)),
            )
        uses = {path: [(gradient**2).sum((0, 1))] for path, gradient in gradients.items()}
        for site in sites:
            keys = instance_keys(jax.random.fold_in(key, 2**31 + site.number), chunk.ids)
            with jax.named_scope(site.name):
                found = _site_factors(
                    site, by_path(params), inputs[site.number], cotangents[site.number], chunk, keys, widest
                )
            for path, factor in found.items():
                uses.setdefault(path, []).append(factor)
        return {path: _pooled(factors) for path, factors in uses.items()}, None

    with jax.named_scope("factors"):
        return over_chunks(objective, work, (params, preparation(objective)(params), key), data, noise)[0]


def decompose(mesh: Mesh, factors: Factors) -> Factors:
    """Replace each side by its eigendecomposition. The devices share the work."""
    sides, layout = jax.tree.flatten({path: f for path, f in factors.items() if isinstance(f, Kronecker)})

    def decomposed(side: Array) -> Eigen:
        # A dead unit's row of zeros can stall the iteration; a shift moves no eigenvector.
        shift = 1e-6 * jnp.abs(side).max() + jnp.finfo(side.dtype).tiny
        values, vectors = jax.vmap(eigh)(side + shift * jnp.eye(side.shape[-1], dtype=side.dtype)[None])
        return Eigen(jnp.maximum(values - shift, 0), vectors)

    with jax.named_scope("eigh"):
        done = shared_out(mesh, decomposed, dict(enumerate(sides)), lambda side: side.size * side.shape[-1])
    return factors | layout.unflatten([done[place] for place in range(len(sides))])


def _rotate(matrix: Array, side: Eigen, pattern: str) -> Array:
    return jnp.einsum(pattern, _blocked(matrix, *side.values.shape), side.vectors).reshape(len(matrix), -1)


def eigenvalues(factor: Any) -> Array:
    return jnp.outer(factor.inputs.values, factor.outputs.values) if isinstance(factor, Kronecker) else factor


def _rotated(path: str, factor: Any, v: Mapping[str, Array]) -> Array:
    """The factor's part of v in its eigenvectors, shaped like its `eigenvalues`."""
    if not isinstance(factor, Kronecker):
        return v[path]
    _, layout, bias = factor.block
    matrix = layout.matrix(v[path])
    matrix = jnp.concatenate([matrix, v[bias].reshape(1, -1)]) if bias else matrix
    return _rotate(_rotate(matrix.T, factor.inputs, "rbi,bij->rbj").T, factor.outputs, "rbi,bij->rbj")


def whitened(decomposed: Factors, v: Mapping[str, Array], scale: Array, shift: Array) -> Array:
    """A vector whose squared norm is v' (scale factors + shift I)^-1 v, for v by key path."""
    covered = {f.block.bias for f in decomposed.values() if isinstance(f, Kronecker)} | set(decomposed)
    parts = [
        _rotated(path, f, v) / jnp.sqrt(scale * eigenvalues(f) + shift) for path, f in decomposed.items()
    ]
    parts += [v[path] / jnp.sqrt(shift) for path in v if path not in covered]
    return jnp.concatenate([part.ravel() for part in parts])


def _solve(
    path: str, factor: Any, v: Mapping[str, Array], damping: Array, relative: float
) -> dict[str, Array]:
    shift = damping + relative * (values := eigenvalues(factor)).mean()
    rotated = _rotated(path, factor, v) / (values + jnp.where(shift > 0, shift, 1))
    if not isinstance(factor, Kronecker):
        return {path: rotated}
    _, layout, bias = factor.block
    matrix = _rotate(_rotate(rotated, factor.outputs, "rbj,bij->rbi").T, factor.inputs, "rbj,bij->rbi").T
    rows, columns = v[path].size // layout.fan_out, layout.fan_out
    last_row = {bias: matrix[rows, :columns].reshape(v[bias].shape)} if bias else {}
    return {path: layout.weight(matrix[:rows, :columns], v[path].shape), **last_row}


def precondition(decomposed: Factors, v: PyTree, damping: Array, relative: float = 0) -> PyTree:
    """(factors + damping I)^-1 v. Each block's damping grows by `relative` times its mean eigenvalue."""
    with jax.named_scope("precondition"):
        parts = [_solve(path, factor, by_path(v), damping, relative) for path, factor in decomposed.items()]
        return replaced(v, {path: leaf for part in parts for path, leaf in part.items()})
