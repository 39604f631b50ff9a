"""fast-newton's direction: each weight's momentum, orthogonalised and scaled to that weight's own size."""

import math
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from simplenn_jax.base.backend import for_cpu, multiplies_in_bfloat16
from simplenn_jax.base.trees import PyTree, by_path, norm, replaced
from simplenn_jax.kernels import compiled, direct
from simplenn_jax.kernels.linear import matmul
from simplenn_jax.models.protocol import Layout
from simplenn_jax.models.sites import Anatomy
from simplenn_jax.objective.execution import shared_out

# docs/fast-newton.md gives the reason for each of these.
SHARE, HEAD, VECTOR, TRAINED = 0.085, 0.5, 0.3, 0.4
# The quintic of Jordan et al. (2024). Three rounds bring singular values from 1/40 up to about 1.
_QUINTIC, _ROUNDS = (3.4445, -4.775, 2.0315), 3
_BLOCK_WIDTH = 128


def _unit(a: Array) -> Array:
    return a / jnp.maximum(norm(a), jnp.finfo(a.dtype).tiny)


def _times(a: Array, b: Array, turned: bool = False) -> Array:
    """For stacks of matrices."""
    if compiled.instructions(a.dtype) == compiled.NONE:
        return matmul(a, b, multiplies_in_bfloat16(), turned)
    return jnp.stack([direct.matmul(left, right, turned) for left, right in zip(a, b, strict=True)])


def _newton_schulz(_: Array, x: Array) -> Array:
    (a, b, c), gram = _QUINTIC, _times(x, x, turned=True)
    return a * x + _times(b * gram + c * _times(gram, gram), x)


def orthogonalised(matrix: Array) -> Array:
    """Of norm 1, with the same singular vectors and nearly equal singular values.

    Where both sides are wider than 128, blocks of at most that width along the shorter one are treated apart.
    """
    tall = len(matrix) > matrix.shape[1]
    rows = matrix.T if tall else matrix
    blocks = -(-len(rows) // _BLOCK_WIDTH)
    x = jax.vmap(_unit)(jnp.pad(rows, [(0, -len(rows) % blocks), (0, 0)]).reshape(blocks, -1, rows.shape[1]))
    x = lax.fori_loop(0, _ROUNDS, _newton_schulz, x, unroll=not for_cpu())
    x = x.reshape(-1, rows.shape[1])[: len(rows)]
    return _unit(x.T if tall else x)


def direction(
    mesh: Mesh,
    params: PyTree,
    momentum: PyTree,
    parts: Anatomy,
    levels: Mapping[str, Array],
    pretrained: Collection[str] = (),
) -> tuple[PyTree, Array]:
    """The step along `momentum` to the edge of the trust region, and whether there is such an edge.

    A matrix may move by a share of its own norm, and a site's bias by a share of the site's RMS output,
    which `levels` holds. While every weight that moves is zero, nothing has a size to take a share of.
    The weights at the key paths in `pretrained` take a smaller share.
    """
    weights, pushes = by_path(params), by_path(momentum)
    layouts = {path: role for path, role in parts.roles.items() if isinstance(role, Layout)}
    matrices = {path: layout.matrix(pushes[path]) for path, layout in layouts.items()}
    level_of = {path: levels.get(site.name, 1.0) for site in parts.sites for path in site.roles}
    head = parts.sites[-1].roles if parts.sites and len(matrices) > 1 else ()
    with jax.named_scope("orthogonalise"):
        units = shared_out(mesh, orthogonalised, matrices, lambda m: m.size * min(*m.shape, _BLOCK_WIDTH))

    steps, sized = {}, []
    for path, role in parts.roles.items():
        weight, root = weights[path], math.sqrt(weights[path].size)
        unit = layouts[path].weight(units[path], weight.shape) if path in layouts else _unit(pushes[path])
        if matrices and path not in layouts:
            radius = VECTOR * (root * level_of[path] if role == "bias" else jnp.maximum(norm(weight), root))
        else:
            # Weights that start at zero get the norm that would keep their inputs' variance.
            size, fan_out = norm(weight), layouts[path].fan_out if path in layouts else weight.size
            radius = jnp.where(size > 0, size, math.sqrt(fan_out)) * (HEAD if path in head else 1)
            sized.append((size > 0) & (norm(unit) > 0))
        if path in pretrained:
            radius *= TRAINED
        steps[path] = SHARE * radius * unit
    return replaced(momentum, steps), jnp.stack(sized).any()
