"""Memory by layer, and the totals of Texas Instruments' TIML library."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from simplenn_jax.base.trees import count
from simplenn_jax.models.network.layer import Shape, with_shapes
from simplenn_jax.models.network.network import Network, param_shapes


class LayerRow(NamedTuple):
    """`flops` are for one image. Forward and backward bytes are for one chunk."""

    name: str
    shape: Shape
    parameters: int
    flops: int
    forward_bytes: int
    backward_bytes: int
    params_bytes: int


class Accounting(NamedTuple):
    layers: list[LayerRow]
    forward_bytes: int
    backward_bytes: int
    params_bytes: int
    fixed_bytes: int
    pool_bytes: int


@functools.lru_cache(maxsize=32)
def account(net: Network, chunk: int, dtype: Any, raw_dtype: Any) -> Accounting:
    """Forward is a layer's output. Backward is the derivative by that output and by the layer's weights."""
    size, pixels = np.dtype(dtype).itemsize, math.prod(net.input_shape)
    rows = [LayerRow("input", net.input_shape, 0, 0, chunk * pixels * size, 0, 0)]
    for (layer, shape), params in zip(
        with_shapes(net.layers, net.input_shape), param_shapes(net), strict=True
    ):
        output, weights = layer.output_shape(shape), count(params)
        forward = chunk * math.prod(output) * size
        number = 1 + sum(row.name.rstrip("0123456789") == layer.kind for row in rows)
        name, backward = f"{layer.kind}{number}", forward + weights * size
        rows.append(LayerRow(name, output, weights, layer.flops(shape), forward, backward, weights * size))
    forward = [row.forward_bytes for row in rows]
    raw_chunk = chunk * pixels * np.dtype(raw_dtype).itemsize
    return Accounting(
        layers=rows,
        forward_bytes=sum(forward),
        backward_bytes=sum(row.backward_bytes for row in rows),
        params_bytes=sum(row.params_bytes for row in rows),
        # Bookkeeping: the mean image and scale, and each instance's label, number and weight.
        fixed_bytes=(pixels + 1) * size + chunk * (8 + size),
        pool_bytes=max(a + b for a, b in zip([raw_chunk, *forward], forward, strict=False)),
    )
