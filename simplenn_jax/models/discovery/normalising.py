"""Recognising batch normalisation: (x - mean) / sqrt(variance + epsilon), with one mean for each channel.

The match is by algebra, and not by a library's names. Whatever differs from it, if only by a factor or a
`stop_gradient`, stays as it was written.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax.core
import numpy as np
from jax import Array

from simplenn_jax.kernels import normalisation
from simplenn_jax.kernels.normalisation import Statistics
from simplenn_jax.models.discovery.axes import Labels, labelled, moved, present
from simplenn_jax.models.discovery.graph import Node, Value, needed

Test = Callable[[Value], bool]


class Normalising(NamedTuple):
    x: Value
    channel: int  # Its axis.
    epsilon: float
    fixed: tuple[Value, ...]  # The mean and the variance, unless they are those of x over its unit.

    @property
    def order(self) -> tuple[int, ...]:
        """The axes of x, with the channels last."""
        return *(axis for axis in range(len(self.x.shape)) if axis != self.channel), self.channel

    def arguments(self, x: Array, units: int, fixed: Sequence[Array]) -> tuple[Array, Statistics | None]:
        """The rows and the statistics as the kernels take them, from an x that has its channels last."""
        rows = x.reshape(1 if fixed else units, -1, x.shape[-1])
        return rows, Statistics(*(array.reshape(1, -1) for array in fixed)) if fixed else None

    def run(self, x: Array, *fixed: Array) -> list[Array]:
        order = 0, *(axis + 1 for axis in self.order)
        x = x.transpose(order)
        rows, statistics = self.arguments(x, len(x), fixed)
        normal, _ = normalisation.normalised(rows, self.epsilon, statistics)
        return [normal.reshape(x.shape).transpose(np.argsort(order).tolist())]


class _Sum(NamedTuple):
    """`factor` times the sum of some terms over those of their axes that are not among the `labels`."""

    labels: Labels
    factor: float


def _is_move(node: Node) -> bool:
    """Whether it only rearranges the axes of its operand, and repeats nothing."""
    if len(node.inputs) != 1 or node.inputs[0].size != node.outputs[0].size:
        return False
    return moved(node, labelled(node.inputs[0].shape)) is not None


def _is_sum(node: Node) -> bool:
    """Equinox sums over its batch by name, and `vmap` has turned that name into an axis."""
    if node.kind not in ("reduce_sum", "psum") or len(node.inputs) != 1:
        return False
    return all(isinstance(axis, int | np.integer) for axis in node.params["axes"])


class _Algebra:
    """Questions about how the values of a graph are made."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._makers = {value: node for node in nodes for value in node.outputs}

    def operands(self, value: Value, *kinds: str) -> tuple[Value, ...]:
        """Those of the operation that makes `value`, if it is of one of these kinds."""
        node = self._makers.get(value)
        return node.inputs if node is not None and node.kind in kinds else ()

    def number(self, value: Value) -> float | None:
        """If all its entries are one constant."""
        while operands := self.operands(value, "broadcast_in_dim"):
            value = operands[0]
        is_known = value.constant is not None and not isinstance(value.constant, jax.core.Tracer)
        return float(np.asarray(value.constant).item()) if is_known and value.size == 1 else None

    def source(self, vector: Value) -> Value:
        """The same numbers, before they were reshaped or chosen by a constant."""
        node = self._makers.get(vector)
        if node is None:
            return vector
        if node.kind == "select_n" and (choice := self.number(node.inputs[0])) is not None:
            return self.source(node.inputs[1 + int(choice)])
        return self.source(node.inputs[0]) if _is_move(node) else vector

    def with_number(self, value: Value, kind: str) -> tuple[Value, float] | None:
        """The two operands of a symmetric operation, if one of them is a constant."""
        operands = self.operands(value, kind)
        for other, constant in (operands, operands[::-1]) if operands else ():
            if (number := self.number(constant)) is not None:
                return other, number
        return None

    def is_square(self, value: Value, of: Test) -> bool:
        node = self._makers.get(value)
        if node is None or not (node.kind in ("square", "mul") or node.params.get("y") == 2):
            return False
        return all(operand.shape == value.shape and of(operand) for operand in node.inputs)

    def sum(self, value: Value, is_term: Test) -> _Sum | None:
        if is_term(value):
            return _Sum(labelled(value.shape), 1)
        node = self._makers.get(value)
        if node is None or not (_is_move(node) or _is_sum(node) or node.kind == "div"):
            return None
        if (inner := self.sum(node.inputs[0], is_term)) is None:
            return None
        if _is_sum(node):
            kept = (label for axis, label in enumerate(inner.labels) if axis not in node.params["axes"])
            return inner._replace(labels=tuple(kept))
        if _is_move(node):
            return inner._replace(labels=moved(node, inner.labels))
        divisor = self.number(node.inputs[1])
        return inner._replace(factor=inner.factor / divisor) if divisor else None


class _Moments(NamedTuple):
    """Questions about the statistics of `x` in each channel."""

    algebra: _Algebra
    x: Value
    channel: int

    def is_along_the_channels(self, value: Value) -> bool:
        return value.shape == tuple(
            size if axis == self.channel else 1 for axis, size in enumerate(self.x.shape)
        )

    def _is_x(self, value: Value) -> bool:
        return value is self.x

    def is_mean(self, vector: Value, is_term: Test | None = None) -> bool:
        found = self.algebra.sum(self.algebra.source(vector), is_term or self._is_x)
        if found is None or present(found.labels) != (self.channel,):
            return False
        return math.isclose(found.factor, self.x.shape[self.channel] / self.x.size, rel_tol=1e-9)

    def _is_centred(self, value: Value) -> bool:
        x, mean = self.algebra.operands(value, "sub") or (None, value)
        return x is self.x and self.is_along_the_channels(mean) and self.is_mean(mean)

    def is_variance(self, vector: Value) -> bool:
        algebra, vector = self.algebra, self.algebra.source(vector)
        if (clipped := algebra.with_number(vector, "max")) and clipped[1] == 0:
            return self.is_variance(clipped[0])
        if operands := algebra.operands(vector, "sub"):
            squares, square = operands
            return self.is_mean(
                squares, lambda term: algebra.is_square(term, self._is_x)
            ) and algebra.is_square(algebra.source(square), self.is_mean)
        return self.is_mean(vector, lambda term: algebra.is_square(term, self._is_centred))


def _matched(algebra: _Algebra, centred: Value, factor: Value, root: str) -> Normalising | None:
    """`centred` is multiplied or divided by `factor`, which should be that `root` of the variance."""
    x, mean = algebra.operands(centred, "sub") or (None, centred)
    inner = algebra.operands(algebra.source(factor), root)
    padded = algebra.with_number(algebra.source(inner[0]), "add") if inner else None
    if x is None or not padded or not x.batched or x.shape != centred.shape:
        return None
    channels = present(labelled(mean.shape))
    if len(channels) != 1 or padded[0].size != mean.size:
        return None
    # A layer normalisation of one sequence has this form too, but it would have to be transposed.
    if len(x.shape) < 4 and channels[0] != len(x.shape) - 1:
        return None
    variance, epsilon = padded
    moments = _Moments(algebra, x, channels[0])
    if not (moments.is_along_the_channels(mean) and moments.is_along_the_channels(factor)):
        return None
    if not mean.batched and not variance.batched:
        return Normalising(x, moments.channel, epsilon, (mean, variance))
    is_measured = moments.is_mean(mean) and moments.is_variance(variance)
    return Normalising(x, moments.channel, epsilon, ()) if is_measured else None


def with_normalisations(nodes: Sequence[Node], weights: Collection[Value]) -> list[Node]:
    """The same operations, where each that ends a normalisation has become one of the kind "normalise"."""
    algebra = _Algebra(nodes)

    def is_trained(values: Sequence[Value]) -> bool:
        read = {*values, *(value for node in needed(nodes, values) for value in node.inputs)}
        return not read.isdisjoint(weights)

    def replaced(node: Node) -> Node:
        if node.kind not in ("mul", "div") or node.outputs[0].dtype not in (np.float32, np.float64):
            return node
        first, second = node.inputs
        if node.kind == "div":
            found = _matched(algebra, first, second, "sqrt")
        else:
            found = _matched(algebra, first, second, "rsqrt") or _matched(algebra, second, first, "rsqrt")
        if found is None or (found.fixed and is_trained(found.fixed)):
            return node
        return Node("normalise", (found.x, *found.fixed), node.outputs, found.run, {"normalising": found})

    return list(map(replaced, nodes))
