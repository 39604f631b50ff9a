"""Recognising the nodes where a weight enters linearly, with the operations around them that can be fused."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from simplenn_jax.base.trees import Shape
from simplenn_jax.kernels.sliding import MOST_ENTRIES, Window
from simplenn_jax.kernels.windows import Geometry
from simplenn_jax.models.discovery.axes import Labels, View, labelled, moved, present, views_of
from simplenn_jax.models.discovery.graph import Node, Value, needed, per_unit, sole_readers
from simplenn_jax.models.discovery.normalising import Normalising, with_normalisations
from simplenn_jax.models.discovery.operations import Affine, Convolution, Operation, Product
from simplenn_jax.models.discovery.substitutes import is_relu
from simplenn_jax.models.discovery.tracing import Graph
from simplenn_jax.models.discovery.use import Use
from simplenn_jax.models.protocol import Layout, Visit

Views = Mapping[Value, View]


def _labels(shape: Shape, order: Sequence[int]) -> Labels:
    """For an array of `shape` whose axis order[i] is the operation's axis i."""
    return tuple(None if size == 1 else list(order).index(axis) for axis, size in enumerate(shape))


def _rows(x: Value, last: Sequence[int], unit: int) -> tuple[tuple[int, ...], Shape, Shape] | None:
    """With the `last` axes at the end: the order, the other axes' sizes, and one instance's two sizes."""
    first = [axis for axis in range(len(x.shape)) if axis not in last]
    sizes = tuple(x.shape[axis] for axis in first)
    positions, rest = divmod(math.prod(sizes), unit)
    return None if rest else ((*first, *last), sizes, (positions, x.size // math.prod(sizes)))


def _affine(node: Node, views: Views, unit: int) -> Use | None:
    (y,) = node.outputs
    for x, weight in (node.inputs, node.inputs[::-1]):
        if (
            x.batched
            and x.shape == y.shape
            and (view := views.get(weight))
            and (rows := _rows(x, view.axes, unit))
        ):
            order, _, instance = rows
            weights = (view.source, None) if node.kind == "mul" else (None, view.source)
            shape = tuple(x.shape[axis] for axis in order)
            return Use(
                Affine(), weights, x, order, instance, shape, len(view.axes), y, _labels(y.shape, order)
            )
    return None


def _product(node: Node, views: Views, unit: int) -> Use | None:
    (y,), (contracted, batch) = node.outputs, node.params["dimension_numbers"]
    side = int(node.inputs[0].batched)  # The weight's.
    x, weight = node.inputs[1 - side], node.inputs[side]
    view, rows = views.get(weight), _rows(x, contracted[1 - side], unit)
    if any(batch) or not x.batched or not view or view.source.size != weight.size or not rows:
        return None
    (order, sizes, instance), free = rows, [a for a in range(len(weight.shape)) if a not in contracted[side]]
    layout = Layout(view.shape, view.at(contracted[side]), view.at(free))
    labels = _labels(y.shape, np.roll(np.arange(len(y.shape)), 0 if side else len(sizes)).tolist())
    shape = (*sizes, *(weight.shape[axis] for axis in free))
    return Use(Product(layout), (view.source, None), x, order, instance, shape, len(free), y, labels)


def _convolution(node: Node, views: Views, unit: int) -> Use | None:
    """A kernel that is computed, and so is no site, still gets our faster forms."""
    (x, kernel), (y,), params = node.inputs, node.outputs, node.params
    (batch, channels, *spatial), (outputs, inputs, *sides), (n, features, *places) = params[
        "dimension_numbers"
    ]
    if (
        kernel.batched
        or not x.batched
        or params["batch_group_count"] > 1
        or x.shape[batch] % unit
        or not spatial
    ):
        return None
    view = views[kernel] if kernel in views and views[kernel].source.size == kernel.size else View.of(kernel)
    sizes, groups = tuple(kernel.shape[axis] for axis in sides), params["feature_group_count"]
    window = Window(sizes, tuple(params["window_strides"]), tuple(params["rhs_dilation"]))
    # The fast forms pad all four sides alike. Any other padding is done before the operation.
    square = window == ((sizes[0],) * 2, (window.strides[0],) * 2, (1, 1)) and sizes[0] ** 2 <= MOST_ENTRIES
    fast = square and groups == 1 and not window.tiles_the_input
    even = max(0, min(*(min(pair) for pair in params["padding"]), sizes[0] - 1)) if fast else 0
    pairs = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(int(low - even), int(high - even), gap - 1) for (low, high), gap in pairs]
    lengths = [
        low + high + x.shape[axis] + gap * (x.shape[axis] - 1)
        for axis, (low, high, gap) in zip(spatial, padding, strict=True)
    ]
    layout = Layout(view.shape, view.at([*sides, inputs]), view.at([outputs]))
    geometry = Geometry(sizes[0], window.strides[0], int(even), 1) if fast else None
    return Use(
        Convolution(layout, window, groups, geometry, (*lengths, x.shape[channels])),
        (view.source, None),
        x,
        (batch, *spatial, channels),
        (x.shape[batch] // unit, *lengths, x.shape[channels]),
        tuple(y.shape[axis] for axis in (n, *places, features)),
        1,
        y,
        _labels(y.shape, (n, *places, features)),
        ((0, 0, 0), *padding, (0, 0, 0)),
    )


_MATCHERS: dict[str, Callable[[Node, Views, int], Use | None]] = {
    "mul": _affine,
    "add": _affine,
    "dot_general": _product,
    "conv_general_dilated": _convolution,
}


def _biased(use: Use, node: Node, views: Views) -> Use | None:
    if node.kind != "add" or use.weights[1] or use.rectified or node.outputs[0].shape != use.y.shape:
        return None
    view = views.get(node.inputs[node.inputs[0] is use.y])
    features = present(labelled(use.shape)[len(use.shape) - use.features :])
    if view is None or tuple(use.labels[axis] for axis in view.axes) != features:
        return None
    return dataclasses.replace(use, weights=(use.weights[0], view.source), y=node.outputs[0])


def _pooled(use: Use, node: Node) -> Use | None:
    convolution, params = use.operation, node.params
    if (
        node.kind != "reduce_window_max"
        or not isinstance(convolution, Convolution)
        or not convolution.geometry
    ):
        return None
    size = max(params["window_dimensions"])
    wanted = tuple(size if label in (1, 2) else 1 for label in use.labels)
    plain = not np.any(params["padding"]) and {*params["base_dilation"], *params["window_dilation"]} == {1}
    if not (plain and params["window_dimensions"] == params["window_strides"] == wanted):
        return None
    if not {1, 2} <= set(use.labels) or size**2 > MOST_ENTRIES:
        return None
    n, rows, columns, channels = use.shape
    fused = dataclasses.replace(convolution, geometry=convolution.geometry._replace(pool=size))
    return dataclasses.replace(
        use, operation=fused, shape=(n, rows // size, columns // size, channels), y=node.outputs[0]
    )


def _extended(use: Use, readers: Mapping[Value, Node], views: Views, pools: bool) -> Use:
    """`use` with what alone reads its output: a bias, and then a ReLU and a max-pool in either order."""
    settled = use
    while node := readers.get(use.y):
        if pools and (pooled := _pooled(use, node)):
            settled = use = pooled
            pools, views = False, {}
        elif biased := _biased(use, node, views):
            settled = use = biased
        elif is_relu(node):
            settled = use = dataclasses.replace(use, y=node.outputs[0], rectified=True)
        elif node.outputs[0].size == use.y.size and (labels := moved(node, use.labels)) is not None:
            use = dataclasses.replace(use, y=node.outputs[0], labels=labels)
        else:
            break
    return settled


def _after(normalising: Normalising, use: Use) -> Use:
    """`use` with the normalisation that it alone reads, if it is a scale or a bias for the same channels."""
    if isinstance(use.operation, Affine) and use.features == 1 and use.order == normalising.order:
        return dataclasses.replace(use, x=normalising.x, normalising=normalising)
    return use


def _times(left: Value, right: Value, output: Value | None = None) -> Node:
    shape = jnp.broadcast_shapes(left.shape, right.shape)
    output = output or Value(shape, left.dtype, left.batched or right.batched)
    return Node("mul", (left, right), (output,), per_unit(lambda a, b: [lax.mul(a, b)], (left, right)))


def _scales_last(nodes: Sequence[Node], results: Collection[Value], views: Views) -> list[Node]:
    """Flax normalises by x * (r * scale). Only as (x * r) * scale is the scale a site."""
    readers, later = sole_readers(nodes, results), {}
    for inner in (node for node in nodes if node.kind == "mul"):
        (product,), (r, scale) = inner.outputs, sorted(inner.inputs, key=lambda value: value in views)
        outer = readers.get(product)
        if scale in views and r not in views and outer and outer.kind == "mul":
            x = outer.inputs[outer.inputs[0] is product]
            if x.batched and x.shape == outer.outputs[0].shape:
                first = _times(x, r)
                later[outer.outputs[0]] = [first, _times(first.outputs[0], scale, outer.outputs[0])]
    return needed([new for node in nodes for new in later.get(node.outputs[0], [node])], results)


def _matched(node: Node, views: Views, unit: int) -> Use | None:
    values = (*node.inputs, *node.outputs)
    ordinary = len({value.dtype for value in values}) == 1 and all(value.size for value in values)
    real = ordinary and node.outputs[0].dtype in (np.float32, np.float64)
    return _MATCHERS[node.kind](node, views, unit) if real and node.kind in _MATCHERS else None


def _unnamed(*_: Any) -> Sequence[Array]:
    raise AssertionError("a use runs only through `with_visit`")


def with_uses(graph: Graph, weights: Collection[Value], pools: bool) -> Graph:
    """The same function, with a node of kind "use" for each match. `pools` allows fused pooling."""
    views = views_of(graph.nodes, weights)
    nodes = _scales_last(graph.nodes, graph.results, views)
    nodes = needed(with_normalisations(nodes, weights), graph.results)
    readers, uses = sole_readers(nodes, graph.results), {}
    normalised = {node.outputs[0]: node.params["normalising"] for node in nodes if node.kind == "normalise"}
    for node in nodes:
        if use := _matched(node, views, graph.unit):
            use = _extended(use, readers, views if set(use.weights) <= {None, *weights} else {}, pools)
            if use.x in readers and use.x in normalised:
                use = _after(normalised[use.x], use)
            # A bias matches by itself too, but the product before it has then taken it already.
            uses.setdefault(use.y, Node("use", use.inputs, (use.y,), _unnamed, {"use": use}))
    return graph._replace(nodes=needed([uses.get(node.outputs[0], node) for node in nodes], graph.results))


def with_visit(node: Node, visit: Visit, name: str, operation: Operation) -> Node:
    return node._replace(run=functools.partial(node.params["use"].run, visit, name, operation))
