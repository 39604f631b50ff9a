"""fast-newton's direction: each weight's momentum, orthogonalised and scaled to that weight's own size."""

import math
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from simplenn_jax.base.trees import PyTree, by_path, replaced
from simplenn_jax.kernels.orthogonal import Rounds, newton_schulz, unit
from simplenn_jax.kernels.vectors import norm
from simplenn_jax.models.protocol import Layout
from simplenn_jax.models.sites import Anatomy
from simplenn_jax.objective.execution import shared_out

# docs/fast-newton.md gives the reason for each of these.
SHARE, HEAD, VECTOR, TRAINED = 0.085, 0.5, 0.3, 0.4
# The quintic of Jordan et al. (2024). Three rounds bring singular values from 1/40 up to about 1.
_ROUNDS = Rounds(quintic=(3.4445, -4.775, 2.0315), rounds=3, widest=128)


def orthogonalised(matrix: Array) -> Array:
    """Of norm 1, with the same singular vectors and nearly equal singular values.

    Where both sides are wider than 128, blocks of at most that width along the shorter one are treated apart.
    """
    return newton_schulz(matrix, _ROUNDS)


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
        units = shared_out(mesh, orthogonalised, matrices, lambda m: m.size * min(*m.shape, _ROUNDS.widest))

    steps, sized = {}, []
    for path, role in parts.roles.items():
        weight, root = weights[path], math.sqrt(weights[path].size)
        way = layouts[path].weight(units[path], weight.shape) if path in layouts else unit(pushes[path])
        if matrices and path not in layouts:
            radius = VECTOR * (root * level_of[path] if role == "bias" else jnp.maximum(norm(weight), root))
        else:
            # Weights that start at zero get the norm that would keep their inputs' variance.
            size, fan_out = norm(weight), layouts[path].fan_out if path in layouts else weight.size
            radius = jnp.where(size > 0, size, math.sqrt(fan_out)) * (HEAD if path in head else 1)
            sized.append((size > 0) & (norm(way) > 0))
        if path in pretrained:
            radius *= TRAINED
        steps[path] = SHARE * radius * way
    return replaced(momentum, steps), jnp.stack(sized).any()
