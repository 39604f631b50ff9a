"""Faster forms of the operations without weights that XLA runs slowly on CPU, above all going backward."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from simplenn_jax.base.trees import Shape
from simplenn_jax.kernels.linear import column_sums, repeated_rows
from simplenn_jax.kernels.pooling import has_compiled_form, maxpooling
from simplenn_jax.kernels.relu import relu
from simplenn_jax.kernels.sliding import MOST_ENTRIES, Window, entries
from simplenn_jax.kernels.windows import pick
from simplenn_jax.models.discovery.graph import Node, rule_name

Run = Callable[..., Array]
_ARITHMETIC = {"add": lax.add, "sub": lax.sub, "mul": lax.mul, "div": lax.div}


@functools.cache
def _relu_source() -> str | None:
    (call,) = jax.make_jaxpr(jax.nn.relu)(np.float32(0)).eqns
    return rule_name(call)


def is_relu(node: Node) -> bool:
    """Only JAX's own, because a user's function of the same values may have another derivative."""
    return (name := rule_name(node.equation)) is not None and name == _relu_source()


def _pooling(node: Node) -> Run | None:
    params, largest = node.params, node.kind == "reduce_window_max"
    window = Window(*(tuple(params[f"window_{name}"]) for name in ("dimensions", "strides", "dilation")))
    if math.prod(window.sizes) > MOST_ENTRIES or set(params["base_dilation"]) != {1}:
        return None
    size, stride = max(window.sizes), max(window.strides)
    leading = [1] * (len(window.sizes) - 3)
    square = window == ((*leading, size, size, 1), (*leading, stride, stride, 1), (1,) * len(window.sizes))

    def run(x: Array) -> Array:
        widths = [(0, 0, 0), *((int(low), int(high), 0) for low, high in params["padding"])]
        x = lax.pad(x, np.asarray(-np.inf if largest else 0, x.dtype), widths)
        if largest and square:
            images = x.reshape(-1, *x.shape[-3:])
            if stride == size or has_compiled_form(images, size):
                return maxpooling(images, size, stride)
        views = entries(x, window)
        return pick(views, views[0].shape, None)[0] if largest else functools.reduce(lax.add, views)

    return run


def _rows_merged(small: Shape, large: Shape) -> int:
    """If `small` is `large` with its leading axes merged into one row, the number of rows; else 1."""
    width = math.prod(small)
    lead = next((axis for axis, size in enumerate(small) if size > 1), len(small))
    return (
        math.prod(large) // width
        if width > 1 and len(small) == len(large) and small[lead:] == large[lead:]
        else 1
    )


def _sum(node: Node) -> Run | None:
    shape = node.inputs[0].shape
    rows = _rows_merged(
        tuple(1 if axis in node.params["axes"] else size for axis, size in enumerate(shape)), shape
    )
    return (lambda x: column_sums(x.reshape(len(x), rows, -1))) if rows > 1 else None


def _arithmetic(node: Node) -> Run | None:
    """An operand that is repeated down the rows has such a sum for its derivative."""
    shape = node.outputs[0].shape
    rows = [_rows_merged(value.shape, shape) for value in node.inputs]
    if (
        not all(value.batched for value in node.inputs)
        or shape not in [v.shape for v in node.inputs]
        or max(rows) == 1
    ):
        return None

    def whole(x: Array, count: int) -> Array:
        return (
            repeated_rows(x.reshape(len(x), 1, -1), count) if count > 1 else x.reshape(len(x), max(rows), -1)
        )

    return lambda *pair: _ARITHMETIC[node.kind](*map(whole, pair, rows))


_FORMS = {"reduce_window_max": _pooling, "reduce_window_sum": _pooling, "reduce_sum": _sum}
_FORMS |= dict.fromkeys(_ARITHMETIC, _arithmetic)


def substituted(node: Node) -> Node:
    output = node.outputs[0]
    if not (output.batched and output.size and jnp.issubdtype(output.dtype, jnp.floating)):
        return node
    form = relu if is_relu(node) else _FORMS[node.kind](node) if node.kind in _FORMS else None

    def run(*arrays: Array) -> Sequence[Array]:
        assert form is not None
        return [form(*arrays).reshape(len(arrays[0]), *output.shape)]

    return node if form is None else node._replace(run=run)
