"""Sums along long vectors: the dot product of two pytrees, and stacks of matrices times their vectors.

XLA compiles several loops for each such sum, and they run at half the memory's speed.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.interpreters import ad

from simplenn_jax.base.trees import PyTree
from simplenn_jax.kernels import compiled


def _instructions(*arrays: Any) -> int:
    are_plain = all(jax.typeof(array).dtype == jnp.float32 for array in arrays)
    return compiled.instructions(jnp.float32) if arrays and are_plain else compiled.NONE


def _plain_dot(*arrays: Array, **_: Any) -> list[Array]:
    half = len(arrays) // 2
    return [jnp.asarray(optax.tree.vdot(arrays[:half], arrays[half:]))]


_dot = compiled.handler("dot", _plain_dot, lambda first, *_, **__: [first.update(shape=(), weak_type=False)])


def _once(number: Array, tree: PyTree) -> Array:
    """XLA would copy a sum over the leaves into the loop over each, and so take quadratic time to compile."""
    # It fails on a barrier in a loop that touches under 1 KB.
    is_long = len(jax.tree.leaves(tree)) > 4 and optax.tree.size(tree) >= 256
    return lax.optimization_barrier(number) if is_long else number


def dot(a: PyTree, b: PyTree) -> Array:
    lefts, structure = jax.tree.flatten(a)
    arrays = [*lefts, *structure.flatten_up_to(b)]
    if instructions := _instructions(*arrays):
        return _dot.bind(*arrays, instructions=instructions)[0]
    return _once(jnp.asarray(optax.tree.vdot(a, b)), a)


def norm(tree: PyTree) -> Array:
    return jnp.sqrt(dot(tree, tree))


def largest(tree: PyTree) -> Array:
    """The largest magnitude."""
    return _once(jnp.stack([jnp.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(tree)]).max(), tree)


def _plain_times(stacks: Array, number: Array, vectors: Array, turned: bool, **_: Any) -> list[Array]:
    stack = lax.dynamic_index_in_dim(stacks, number, keepdims=False)
    return [jnp.einsum("bk,kbp->bp", vectors, stack) if turned else jnp.einsum("kbp,bp->bk", stack, vectors)]


def _result(stacks: Any, number: Any, vectors: Any, turned: bool, **_: Any) -> list[Any]:
    _, rows, matrices, length = stacks.shape
    return [vectors.update(shape=(matrices, length if turned else rows), weak_type=False)]


_times = compiled.handler("stack_times", _plain_times, _result)


def _times_transpose(cotangents: Sequence[Any], stacks: Array, number: Array, _: Any, **static: Any) -> Any:
    other = static | {"turned": not static["turned"]}
    return [None, None, *_times.bind(stacks, number, ad.instantiate_zeros(cotangents[0]), **other)]


ad.primitive_transposes[_times] = _times_transpose


def stack_times(stacks: Array, number: Array, vectors: Array, turned: bool = False) -> Array:
    """`stacks[number]`, which is (k, b, p), holds b matrices of k rows. This gives each times its vector.

    The vectors are (b, p) and the result (b, k). If `turned`, the transposes multiply, and the two swap.
    """
    instructions = _instructions(stacks, vectors) if stacks.size else compiled.NONE
    if instructions == compiled.NONE:
        return _plain_times(stacks, number, vectors, turned)[0]
    return _times.bind(stacks, number, vectors, instructions=instructions, turned=turned)[0]
