"""A sum of several terms of squared residuals, as one model on one set of instances.

Its instances are bundles. Each holds a few instances of every term, in proportion to the terms' sizes. So
every solver can draw batches from it, and each instance meets only its own term's function.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simplenn_jax.base.instances import instance_of, length
from simplenn_jax.base.trees import PyTree, Shape, dtype_of
from simplenn_jax.models.protocol import Piece, Predictor, Visit, just_apply

# residual(params, instance) gives an array, or a pytree of arrays.
Residual = Callable[[PyTree, PyTree], PyTree]
# Filling the last bundles may add this share of instances.
_PADDING = 0.04
# A chunk has about so many residuals, which is enough for the symmetric product to run at its best.
_CHUNK_ROWS = {"cpu": 256, "accelerator": 8192}


class Share(NamedTuple):
    """One term's part of each bundle. Both have the leading axes (bundles, the term's instances in each)."""

    instances: PyTree
    scale: Any  # Of their residuals. It is 0 for a repeat that fills a bundle.


def bundle_count(counts: Sequence[int]) -> int:
    """The most bundles that terms of these sizes fill with little padding."""
    tried = np.arange(max(counts), 0, -1)
    padded = sum(-(-count // tried) * tried for count in counts)
    return int(tried[np.argmax(padded <= (1 + _PADDING) * sum(counts))])


def bundled(data: Mapping[str, PyTree], weights: Mapping[str, np.ndarray]) -> dict[str, Share]:
    """The mean over the bundles of their squared outputs is then the sum of the terms' weighted means."""
    bundles = bundle_count([length(instances) for instances in data.values()])

    def share(name: str) -> Share:
        count = length(data[name])
        places = np.arange(-(-count // bundles) * bundles).reshape(-1, bundles).T
        rows = places % count
        squares = (places < count) * (weights[name][rows] if name in weights else 1.0) * bundles / count
        return Share(jax.tree.map(lambda array: array[rows], data[name]), np.sqrt(squares))

    return {name: share(name) for name in data}


def _scaled(residual: Residual, params: PyTree, one: Share) -> Array:
    found = [jnp.ravel(leaf) for leaf in jax.tree.leaves(residual(params, one.instances))]
    return one.scale * jnp.concatenate(found).astype(dtype_of(params))


@dataclasses.dataclass(frozen=True)
class Terms(Predictor):
    """Its inputs are what `bundled` gives, and its outputs are the scaled residuals."""

    residuals: tuple[tuple[str, Residual], ...]  # By name.
    rows: int = 1  # The outputs of a bundle.

    def pieces(self, x: PyTree, keys: Array | None) -> list[Piece]:
        flat = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), x)
        return [Piece(functools.partial(_scaled, residual), flat[name]) for name, residual in self.residuals]

    def by_term(self, params: PyTree, x: PyTree) -> dict[str, Array]:
        """Each term's outputs, as (bundles, rows)."""
        found = {}
        for (name, _), piece in zip(self.residuals, self.pieces(x, None), strict=True):
            with jax.named_scope("residuals"):
                found[name] = jax.vmap(piece.outputs, (None, 0))(params, piece.parts).reshape(length(x), -1)
        return found

    def scores(
        self, prepared: PyTree, x: PyTree, keys: Array | None = None, visit: Visit = just_apply
    ) -> Array:
        return jnp.concatenate(list(self.by_term(prepared, x).values()), 1)

    def output_shape(self, params: PyTree, x: Any) -> Shape:
        return jax.eval_shape(self.scores, params, self.batch_like(params, instance_of(x), 1)).shape[1:]

    def for_inputs(self, params: PyTree, x: Any, group: int) -> "Terms":
        return dataclasses.replace(self, rows=math.prod(self.output_shape(params, x)))

    def chunk_size(self, cpu: bool) -> int:
        return max(_CHUNK_ROWS["cpu" if cpu else "accelerator"] // self.rows, 1)
