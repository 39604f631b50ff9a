"""fast-newton's direction: each weight's momentum, orthogonalised and scaled to that weight's own size."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from simplenn_jax.base.trees import PyTree, by_path, norm, replaced
from simplenn_jax.models.sites import Anatomy
from simplenn_jax.objective.execution import shared_out

# docs/fast-newton.md gives the reason for each of these.
SHARE, HEAD, VECTOR = 0.12, 0.25, 0.125
# The quintic of Jordan et al. (2024). Three rounds bring singular values from 1/40 up to about 1.
_QUINTIC, _ROUNDS = (3.4445, -4.775, 2.0315), 3
_FULL_WIDTH, _BLOCK_WIDTH = 256, 128


def _unit(a: Array) -> Array:
    return a / jnp.maximum(norm(a), jnp.finfo(a.dtype).tiny)


def _newton_schulz(_: Array, x: Array) -> Array:
    (a, b, c), gram = _QUINTIC, x @ x.mT
    return a * x + (b * gram + c * gram @ gram) @ x


def orthogonalised(weight: Array) -> Array:
    """Of norm 1. As a (fan-in, fan-out) matrix it keeps its singular vectors, with nearly equal values.

    Where both sides are wider than 256, blocks of at most 128 along the shorter one are treated apart.
    """
    matrix = weight.reshape(-1, weight.shape[-1])
    tall = len(matrix) > matrix.shape[1]
    rows = matrix.T if tall else matrix
    blocks = 1 if len(rows) <= _FULL_WIDTH else -(-len(rows) // _BLOCK_WIDTH)
    x = jax.vmap(_unit)(jnp.pad(rows, [(0, -len(rows) % blocks), (0, 0)]).reshape(blocks, -1, rows.shape[1]))
    x = lax.fori_loop(0, _ROUNDS, _newton_schulz, x)
    x = x.reshape(-1, rows.shape[1])[: len(rows)]
    return _unit(x.T if tall else x).reshape(weight.shape)


def direction(
    mesh: Mesh, params: PyTree, momentum: PyTree, parts: Anatomy, levels: Mapping[str, Array]
) -> tuple[PyTree, Array]:
    """The step along `momentum` to the edge of the trust region, and whether there is such an edge.

    A matrix may move by a share of its own norm, and a site's bias by a share of the site's RMS output,
    which `levels` holds. While every weight that moves is zero, nothing has a size to take a share of.
    """
    weights, pushes = (
        {p: leaf for p, leaf in by_path(params).items() if p not in parts.held},
        by_path(momentum),
    )
    matrices = {path: pushes[path] for path, leaf in weights.items() if leaf.ndim > 1}
    site_of = {path: site for site in parts.sites for path in jax.tree.leaves(site.paths)}
    with jax.named_scope("orthogonalise"):
        units = shared_out(mesh, orthogonalised, matrices, lambda m: m.size * min(m.shape[-1], _FULL_WIDTH))

    steps, sized = {}, []
    for path, weight in weights.items():
        unit, root = units[path] if path in matrices else _unit(pushes[path]), math.sqrt(weight.size)
        if matrices and path not in matrices:
            radius = VECTOR * (
                root * levels[site_of[path].name] if path in site_of else jnp.maximum(norm(weight), root)
            )
        else:
            size, head = (
                norm(weight),
                len(matrices) > 1 and path in site_of and site_of[path] is parts.sites[-1],
            )
            # Weights that start at zero get the norm that would keep their inputs' variance.
            radius = jnp.where(size > 0, size, math.sqrt((1, *weight.shape)[-1])) * (HEAD if head else 1)
            sized.append((size > 0) & (norm(unit) > 0))
        steps[path] = SHARE * radius * unit
    return replaced(momentum, steps), jnp.stack(sized).any()
