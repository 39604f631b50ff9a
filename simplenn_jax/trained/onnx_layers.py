"""Our layers as ONNX operators. Images stay NHWC between layers, and runtimes cancel the transposes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from simplenn_jax.base.trees import PyTree, Shape
from simplenn_jax.models.network.layer import Held, Identity, Layer, with_shapes
from simplenn_jax.models.network.layers.activations import ExactGelu, Gelu, Relu, Sigmoid, Softmax, Tanh
from simplenn_jax.models.network.layers.batchnorm import BatchNorm
from simplenn_jax.models.network.layers.conv import Conv
from simplenn_jax.models.network.layers.dense import Dense
from simplenn_jax.models.network.layers.dropout import Dropout
from simplenn_jax.models.network.layers.normalisation import GroupNorm, LayerNorm, LocalResponseNorm
from simplenn_jax.models.network.layers.pooling import AvgPool, GlobalAvgPool, MaxPool
from simplenn_jax.models.network.layers.rescale import Rescale
from simplenn_jax.models.network.layers.residual import Residual
from simplenn_jax.models.network.layers.transformer import Attention, ClassToken, Patches, Tokens
from simplenn_jax.models.network.layers.whiten import Whiten

OPSET = 17


class Graph:
    """A call adds an operator, and names its output. Inputs that are no names become constants."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def whole(self, *numbers: int) -> str:
        return self.constant(numbers, np.int64)

    def __call__(self, operator: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        output = output or f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def reshaped(self, x: str, *shape: int) -> str:
        """`shape` is that of one instance."""
        return self("Reshape", x, self.whole(-1, *shape))

    def on_planes(self, operator: str, x: str, *inputs: Any, **attributes: Any) -> str:
        """For an operator that takes NCHW."""
        y = self(operator, self("Transpose", x, perm=(0, 3, 1, 2)), *inputs, **attributes)
        return self("Transpose", y, perm=(0, 2, 3, 1))

    def affine(self, x: str, scale: Any, bias: Any) -> str:
        return self("Add", self("Mul", x, scale), bias)


def _convolution(g: Graph, layer: Conv | Whiten, weights: PyTree, x: str, shape: Shape) -> str:
    kernel, bias = weights
    if (layer.size, layer.stride, layer.padding) == (1, 1, 0):
        y = g("MatMul", g.reshaped(x, shape[2]), kernel[0, 0])
        return g.reshaped(y if bias is None else g("Add", y, bias), *layer.output_shape(shape))
    arrays = [np.transpose(kernel, (3, 2, 0, 1)), *([] if bias is None else [bias])]
    return g.on_planes("Conv", x, *arrays, strides=[layer.stride] * 2, pads=[layer.padding] * 4)


def _dense(g: Graph, layer: Dense, weights: PyTree, x: str, shape: Shape) -> str:
    return g("Gemm", g.reshaped(x, math.prod(shape)), *weights)


def _pool(g: Graph, layer: MaxPool | AvgPool, weights: PyTree, x: str, shape: Shape) -> str:
    window = {"kernel_shape": [layer.size] * 2, "strides": [layer.stride or layer.size] * 2}
    if isinstance(layer, MaxPool):
        return g.on_planes("MaxPool", x, pads=[layer.padding] * 4, **window)
    return g.on_planes("AveragePool", x, **window)


def _gelu(g: Graph, layer: Gelu, weights: PyTree, x: str, shape: Shape) -> str:
    factor = math.sqrt(2 / math.pi)
    inner = g("Mul", x, g.affine(g("Mul", x, x), 0.044715 * factor, factor))
    return g("Mul", x, g.affine(g("Tanh", inner), 0.5, 0.5))


def _exact_gelu(g: Graph, layer: ExactGelu, weights: PyTree, x: str, shape: Shape) -> str:
    # Runtimes know this order of operations, and fuse it.
    return g("Mul", g("Mul", x, g("Add", g("Erf", g("Div", x, math.sqrt(2))), 1)), 0.5)


def _batch_norm(g: Graph, layer: BatchNorm, weights: PyTree, x: str, shape: Shape) -> str:
    scale, bias, mean, variance = weights
    factor = (1 if scale is None else scale) / np.sqrt(variance + layer.epsilon)
    return g.affine(g("Sub", x, mean), factor, bias)


def _group_norm(g: Graph, layer: GroupNorm, weights: PyTree, x: str, shape: Shape) -> str:
    grouped = g.reshaped(x, math.prod(shape[:-1]), layer.groups, shape[-1] // layer.groups)
    centred = g("Sub", grouped, g("ReduceMean", grouped, axes=(1, 3)))
    variance = g("ReduceMean", g("Mul", centred, centred), axes=(1, 3))
    normal = g("Div", centred, g("Sqrt", g("Add", variance, layer.epsilon)))
    return g.affine(g.reshaped(normal, *shape), *weights)


def _local_response_norm(g: Graph, layer: LocalResponseNorm, weights: PyTree, x: str, shape: Shape) -> str:
    before, after = (layer.size - 1) // 2, layer.size // 2
    if layer.region == "across":  # Taken for NCHW, the channels are the last axis of a plane.
        window = {"kernel_shape": (1, layer.size), "pads": (0, before, 0, after)}
        energy = g("AveragePool", g("Mul", x, x), count_include_pad=1, **window)
    else:
        window = {"kernel_shape": [layer.size] * 2, "pads": (before, before, after, after)}
        energy = g.on_planes("AveragePool", g("Mul", x, x), count_include_pad=1, **window)
    return g("Mul", x, g("Pow", g.affine(energy, layer.alpha, layer.k), -layer.beta))


def _residual(g: Graph, layer: Residual, weights: PyTree, x: str, shape: Shape) -> str:
    pairs = zip(layer.branches(shape), weights, strict=True)
    return g("Add", *(through(g, branch, own, x, shape) for branch, own in pairs))


def _tokens(g: Graph, layer: Tokens, weights: PyTree, x: str, shape: Shape) -> str:
    count, _, channels = layer.output_shape(shape)
    first, positions = layer.prepare(weights, shape)
    padded = g("Pad", g.reshaped(x, count - 1, 1, channels), g.whole(0, 1, 0, 0, 0, 0, 0, 0))
    return g("Add", padded, np.vstack([first, np.reshape(positions, (-1, channels))])[:, None])


def _attention(g: Graph, layer: Attention, weights: PyTree, x: str, shape: Shape) -> str:
    size = shape[2] // (3 * layer.heads)
    parts = g.reshaped(x, shape[0] * shape[1], 3, layer.heads, size)
    queries, keys, values = (
        g("Transpose", g("Gather", parts, g.constant(place, np.int64), axis=2), perm=order)
        for place, order in enumerate([(0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)])
    )
    shares = g("Softmax", g("Mul", g("MatMul", queries, keys), size**-0.5), axis=-1)
    return g.reshaped(
        g("Transpose", g("MatMul", shares, values), perm=(0, 2, 1, 3)), *layer.output_shape(shape)
    )


def _class_token(g: Graph, layer: ClassToken, weights: PyTree, x: str, shape: Shape) -> str:
    spans = [(0, 1), (1, shape[0])][: 1 + layer.with_mean]
    parts = [g("Slice", x, g.whole(start), g.whole(end), g.whole(1)) for start, end in spans]
    return g("Concat", *(g("ReduceMean", part, axes=(1, 2), keepdims=0) for part in parts), axis=1)


# By exact type, because a subclass may behave in any way.
WRITERS: dict[type[Layer], Callable[..., str]] = {
    Conv: _convolution,
    Patches: _convolution,
    Whiten: _convolution,
    Dense: _dense,
    MaxPool: _pool,
    AvgPool: _pool,
    GlobalAvgPool: lambda g, layer, weights, x, shape: g("ReduceMean", x, axes=(1, 2), keepdims=0),
    Relu: lambda g, layer, weights, x, shape: g("Relu", x),
    Sigmoid: lambda g, layer, weights, x, shape: g("Sigmoid", x),
    Tanh: lambda g, layer, weights, x, shape: g("Tanh", x),
    Softmax: lambda g, layer, weights, x, shape: g("Softmax", x, axis=-1),
    Gelu: _gelu,
    ExactGelu: _exact_gelu,
    BatchNorm: _batch_norm,
    GroupNorm: _group_norm,
    LayerNorm: lambda g, layer, weights, x, shape: g(
        "LayerNormalization", x, *weights, epsilon=layer.epsilon
    ),
    LocalResponseNorm: _local_response_norm,
    Rescale: lambda g, layer, weights, x, shape: g("Mul", x, layer.factors),
    Dropout: lambda g, layer, weights, x, shape: x,
    Identity: lambda g, layer, weights, x, shape: x,
    Held: lambda g, layer, weights, x, shape: through(g, [layer.layer], [weights], x, shape),
    Residual: _residual,
    Tokens: _tokens,
    Attention: _attention,
    ClassToken: _class_token,
}


def through(g: Graph, layers: Sequence[Layer], params: Sequence[PyTree], x: str, shape: Shape) -> str:
    for (layer, inner), weights in zip(with_shapes(layers, shape), params, strict=True):
        x = WRITERS[type(layer)](g, layer, weights, x, inner)
    return x
