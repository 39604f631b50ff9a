"""Following an array's axes through operations that only rearrange or repeat it."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from simplenn_jax.base.trees import Shape
from simplenn_jax.models.discovery.graph import Node, Value

# For each axis of an array, the axis of the original that it is. None marks a new axis, or one of length 1.
Labels = tuple[int | None, ...]

_KEEP_THE_ORDER = ("reshape", "squeeze", "expand_dims", "broadcast_in_dim", "copy", "convert_element_type")


def labelled(shape: Shape) -> Labels:
    return tuple(axis if size > 1 else None for axis, size in enumerate(shape))


def present(labels: Iterable[int | None]) -> tuple[int, ...]:
    return tuple(label for label in labels if label is not None)


def _keeps_the_order(node: Node) -> bool:
    reorders = node.kind == "reshape" and node.params["dimensions"] is not None
    return node.kind in _KEEP_THE_ORDER and not reorders and node.inputs[0].dtype == node.outputs[0].dtype


def moved(node: Node, labels: Labels) -> Labels | None:
    """The labels of a node's output, from those of its input; None if it does more than move axes."""
    if node.kind == "transpose":
        return tuple(labels[axis] for axis in node.params["permutation"])
    if not _keeps_the_order(node):
        return None
    before, after = node.inputs[0].shape, node.outputs[0].shape
    if node.kind == "broadcast_in_dim":
        return tuple(
            map(dict(zip(node.params["broadcast_dimensions"], labels, strict=True)).get, range(len(after)))
        )
    if [size for size in before if size > 1] != [size for size in after if size > 1]:
        return None
    long = (label for label, size in zip(labels, before, strict=True) if size > 1)
    return tuple(next(long) if size > 1 else None for size in after)


class View(NamedTuple):
    """An array that is `source`, reshaped to `shape`, with its axes placed as `labels` say."""

    source: Value
    shape: Shape
    labels: Labels

    @staticmethod
    def of(value: Value) -> "View":
        return View(value, value.shape, labelled(value.shape))

    def at(self, axes: Iterable[int]) -> tuple[int, ...]:
        return present(self.labels[axis] for axis in axes)

    @property
    def axes(self) -> list[int]:
        """The axes of the array that hold the source's, in the source's order."""
        return [self.labels.index(label) for label in sorted(present(self.labels))]


def views_of(nodes: Sequence[Node], weights: Collection[Value]) -> dict[Value, View]:
    views = {weight: View.of(weight) for weight in weights}
    for node in nodes:
        if not node.inputs or (view := views.get(node.inputs[0])) is None:
            continue
        output = node.outputs[0]
        if (labels := moved(node, view.labels)) is not None:
            views[output] = view._replace(labels=labels)
        elif (
            _keeps_the_order(node) and output.size == math.prod(view.shape) and view.axes == sorted(view.axes)
        ):
            views[output] = View.of(output)._replace(source=view.source)
    return views
