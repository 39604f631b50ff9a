"""Arithmetic on pytrees, and their leaves by key path."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.extend.core

PyTree = Any
Shape = tuple[int, ...]


def by_path(tree: PyTree) -> dict[str, Any]:
    """Each leaf under its key path, such as "0.kernel", in the order of the leaves."""
    pairs, _ = jax.tree.flatten_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in pairs}


def replaced(tree: PyTree, leaves: Mapping[str, Any]) -> PyTree:
    """`tree`, with `leaves` in place of its own at those key paths."""
    return jax.tree.structure(tree).unflatten([leaves.get(p, leaf) for p, leaf in by_path(tree).items()])


def dtype_of(tree: PyTree) -> Any:
    return jax.tree.leaves(tree)[0].dtype


def shapes_of(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def count(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def bytes_of(tree: PyTree) -> int:
    return sum(count(leaf) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def paths_among(variables: Iterable[Any], traced: Any, tree: PyTree) -> list[str]:
    """In a traced function whose first argument is `tree`, the key path that each variable is, or ""."""
    paths = dict(zip(traced.jaxpr.invars, by_path(tree), strict=False))
    return [paths.get(v, "") if isinstance(v, jax.extend.core.Var) else "" for v in variables]


def with_sources(function: Callable[..., PyTree], tree: PyTree, *others: Any) -> tuple[PyTree, PyTree]:
    """`function(tree, *others)`; and shaped like it, the key path of each leaf that is one of `tree`."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(tree, *others)
    leaves = jax.extend.core.jaxpr_as_fun(traced)(*jax.tree.leaves((tree, others)))
    structure = jax.tree.structure(shapes)
    return structure.unflatten(leaves), structure.unflatten(paths_among(traced.jaxpr.outvars, traced, tree))
