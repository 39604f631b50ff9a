"""Randomness as a function of the key, the purpose and the step, so that no state holds a generator."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.base.backend import for_cpu
from simplenn_jax.objective.examples import Examples, take

_PURPOSES = ("order", "noise", "curvature")
_SWAPS = 32


def stream(key: Array, purpose: str, number: Array | int) -> Array:
    return jax.random.fold_in(jax.random.fold_in(key, _PURPOSES.index(purpose)), number)


def shuffled(key: Array, number: Array | int, total: int) -> Array:
    with jax.named_scope("shuffle"):
        return jax.random.permutation(stream(key, "order", number), jnp.arange(total, dtype=jnp.int32))


def shuffled_at(key: Array, epoch: Array, places: Array, total: int) -> Array:
    """Some entries of an epoch's random permutation, without making the rest; -1 from `total` on.

    It is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012).
    """

    def swap(ids: Array, secret: Array) -> tuple[Array, None]:
        partners = (secret[0] % total + total - ids) % total
        mixed = (jnp.maximum(ids, partners) ^ secret[1]) * jnp.uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA6B)
        return jnp.where(mixed >> 31 == 1, partners, ids), None

    with jax.named_scope("shuffle"):
        secrets = jax.random.bits(stream(key, "order", epoch), (_SWAPS, 2), jnp.uint32)
        ids, _ = lax.scan(
            swap, jnp.minimum(places, total - 1).astype(jnp.uint32), secrets, unroll=not for_cpu()
        )
        return jnp.where(places < total, ids.astype(jnp.int32), -1)


def drawn(data: Examples, key: Array, epoch: Array, places: Array, group: int) -> Examples:
    """The instances at these places of an epoch's permutation."""
    return dataclasses.replace(take(data, shuffled_at(key, epoch, places, data.total), group), epoch=epoch)


def minibatch(data: Examples, key: Array, step: Array, size: int, *, group: int = 1) -> Examples:
    """The mini-batch of `step`, from 0. Each ceil(`data.total` / `size`) steps visit every instance once."""
    size = min(size, data.total)
    epoch, part = jnp.divmod(step, -(-data.total // size))
    return drawn(data, key, epoch, part * size + lax.iota(jnp.int32, size), group)
