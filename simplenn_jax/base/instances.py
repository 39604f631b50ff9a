"""Instances as pytrees of arrays with a common first axis. A plain array is the simplest of them."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.mapped import blocks
from simplenn_jax.base.trees import PyTree, Shape, by_path


def length(batch: PyTree) -> int:
    return jax.tree.leaves(batch)[0].shape[0]


def rows_at(batch: PyTree, rows: Any) -> PyTree:
    """Each array indexed by `rows`. None adds the first axis to one instance."""
    return jax.tree.map(lambda array: array[rows], batch)


def instance_of(batch: PyTree) -> PyTree:
    """The shapes and dtypes of one instance."""
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape[1:], array.dtype), batch)


def batch_of(instance: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype), instance)


def shapes_text(tree: PyTree) -> str:
    return str(jax.tree.map(lambda leaf: leaf.shape, tree))


def is_array(tree: PyTree) -> bool:
    return hasattr(tree, "shape") and hasattr(tree, "dtype")


def with_floats_as(tree: PyTree, dtype: Any) -> PyTree:
    """Whole numbers stay as they are, because they may be indices."""
    return jax.tree.map(lambda a: a.astype(dtype) if jnp.issubdtype(a.dtype, jnp.floating) else a, tree)


def _is_written_out(node: Any) -> bool:
    """Whether it is an array that was typed as nested lists of numbers."""
    return type(node) in (list, tuple) and all(
        np.isscalar(item) or _is_written_out(item) for item in node[:1]
    )


def as_arrays(tree: PyTree) -> PyTree:
    """With an array for each leaf, and for each list of numbers."""
    try:
        return jax.tree.map(
            lambda leaf: leaf if isinstance(leaf, jax.Array) else np.asarray(leaf),
            tree,
            is_leaf=_is_written_out,
        )
    except ValueError as error:
        raise InputError(f"a list of numbers is no array: {error}") from None


def common_length(parts: dict[str, PyTree]) -> int:
    """The number of instances, or a refusal that names the arrays by their key paths."""
    shapes = {path: array.shape for path, array in by_path(parts).items()}
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) != 1 or lengths <= {(), (0,)}:
        found = (
            ", ".join(f"{path} has shape {shape}" for path, shape in shapes.items()) or "there is no array"
        )
        raise InputError(f"all arrays need the same number of instances, 1 or more, but {found}")
    return lengths.pop()[0]


def check_numbers(parts: dict[str, PyTree]) -> None:
    for path, array in by_path(parts).items():
        if array.dtype.kind not in "biuf":
            raise InputError(f"{path} must hold numbers, not {array.dtype}; `train` takes labels of any kind")


def check_finite(parts: dict[str, PyTree]) -> None:
    for path, array in by_path(parts).items():
        for part in blocks(array) if array.dtype.kind == "f" else ():
            if len(bad := np.argwhere(~np.isfinite(array[part]))):
                raise InputError(f"instance {part.start + bad[0, 0]} (from 0) of {path} is NaN or infinite")


def packed(outputs: PyTree) -> Array:
    """A batch of outputs as one array. Those of a pytree stand side by side, in a row for each instance."""
    if is_array(outputs):
        return outputs
    return jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(outputs)], 1)


class Packing(NamedTuple):
    """The inverse of `packed`, for a model whose outputs are a pytree."""

    structure: Any
    shapes: tuple[Shape, ...]  # Of one instance.

    def parts(self, z: Array) -> list[Array]:
        """Any leading axes of `z` stay."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        pieces = jnp.split(z, ends[:-1], -1)
        return [
            piece.reshape((*z.shape[:-1], *shape)) for piece, shape in zip(pieces, self.shapes, strict=True)
        ]

    def unpacked(self, z: Array) -> PyTree:
        return self.structure.unflatten(self.parts(z))
