"""Rescaling that leaves a network's function as it is and lowers the norm of its weights.

Where only homogeneous layers, such as ReLU and pooling, stand between two weighted layers, a channel's
incoming weights can be multiplied by any s > 0 and its outgoing ones divided by s.
"""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.models.network.layer import Layer, PyTree
from simplenn_jax.models.network.layers.conv import Conv
from simplenn_jax.models.network.layers.dense import Dense

# A solver's other estimates belong to the old scale, so one call goes only a little way.
_MOST = 1.25


def _pairs(layers: Sequence[Layer]) -> Iterator[tuple[int, int]]:
    """The places of each two layers that can trade scale."""
    first = None
    for place, layer in enumerate(layers):
        if type(layer) in (Conv, Dense):
            if first is not None:
                yield first, place
            first = place
        elif not layer.homogeneous:
            first = None


def _by_input_channel(kernel: Array, channels: int) -> Array:
    return kernel.reshape(-1, channels, kernel.shape[-1])


def balanced(layers: Sequence[Layer], params: PyTree, *others: PyTree) -> Sequence[PyTree]:
    """`params` with each channel's two norms brought halfway together, and `others` rescaled alike."""
    trees = [list(tree) for tree in (params, *others)]
    for first, second in _pairs(layers):
        (kernel, bias), following = trees[0][first], trees[0][second][0]
        channels = kernel.shape[-1]
        incoming = jnp.sum(kernel.reshape(-1, channels) ** 2, 0) + (0 if bias is None else bias**2)
        outgoing = jnp.sum(_by_input_channel(following, channels) ** 2, (0, 2))
        alive = (incoming > 0) & (outgoing > 0)
        scale = lax.optimization_barrier(
            jnp.where(alive, jnp.clip((outgoing / incoming) ** (1 / 8), 1 / _MOST, _MOST), 1)
        )
        for tree in trees:
            (kernel, bias), (following, its_bias) = tree[first], tree[second]
            shrunk = _by_input_channel(following, channels) / scale[None, :, None]
            tree[first] = (
                kernel * jnp.broadcast_to(scale, kernel.shape),
                None if bias is None else bias * scale,
            )
            tree[second] = shrunk.reshape(following.shape), its_bias
    return [jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(tree)) for tree in trees]
