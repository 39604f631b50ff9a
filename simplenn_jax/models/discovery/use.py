"""A place in a user's graph where one of our operations stands in for several nodes."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array, lax

from simplenn_jax.base.trees import Shape
from simplenn_jax.kernels import normalisation
from simplenn_jax.kernels.relu import relu
from simplenn_jax.models.discovery.axes import Labels, present
from simplenn_jax.models.discovery.graph import Value
from simplenn_jax.models.discovery.normalising import Normalising
from simplenn_jax.models.discovery.operations import Convolution, Operation
from simplenn_jax.models.protocol import Visit, is_watched


@dataclasses.dataclass(frozen=True)
class Use:
    """An operation, and how its arrays, whose axes are in its own order, relate to the graph's.

    Attributes:
        order: The axes of `x` in the operation's order. `padding` is then added to them.
        input_shape: Of one instance, as the operation takes it.
        shape: The operation's output for one unit. Its last `features` axes are those of a bias.
        labels: Where those axes are in `y`.
        rectified: Whether a ReLU follows the operation and its pooling.
        normalising: What is done to `x` before a scale or a bias.
    """

    operation: Operation
    weights: tuple[Value | None, Value | None]
    x: Value
    order: tuple[int, ...]
    input_shape: Shape
    shape: Shape
    features: int
    y: Value
    labels: Labels
    padding: tuple[tuple[int, int, int], ...] = ()
    rectified: bool = False
    normalising: Normalising | None = None

    @property
    def inputs(self) -> tuple[Value, ...]:
        """What `run` takes."""
        return self.x, *filter(None, self.weights), *(self.normalising.fixed if self.normalising else ())

    def _applied(self, visit: Visit, name: str, operation: Operation, weights: Any, x: Array) -> Array:
        if (
            self.rectified
            and isinstance(operation, Convolution)
            and not is_watched(visit, operation, weights)
        ):
            return operation.rectified(weights, x)
        y = visit(name, operation, weights, x)
        y = y + x if weights[0] is None else y
        return relu(y) if self.rectified else y

    def run(self, visit: Visit, name: str, operation: Operation, x: Array, *given: Array) -> list[Array]:
        arrays, units = iter(given), len(x)
        weights = tuple(None if weight is None else next(arrays) for weight in self.weights)
        x = x.transpose(0, *(axis + 1 for axis in self.order))
        if any(map(any, self.padding)):
            x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *self.padding])
        x = x.reshape(-1, *self.input_shape)
        if self.normalising is None:
            y = self._applied(visit, name, operation, weights, x)
        else:
            rows, fixed = self.normalising.arguments(x, units, list(arrays))
            epsilon, activation = self.normalising.epsilon, "relu" if self.rectified else None
            if normalisation.has_fused_form(rows) and not is_watched(visit, operation, weights):
                scale, bias = (None if weight is None else weight.ravel() for weight in weights)
                y, _ = normalisation.fused(rows, scale, bias, epsilon, activation, fixed)
            else:
                normal, _ = normalisation.normalised(rows, epsilon, fixed)
                y = self._applied(visit, name, operation, weights, normal.reshape(x.shape))
        axes = list(present(self.labels))
        axes += [axis for axis in range(len(self.shape)) if axis not in axes]
        return [
            y.reshape(units, *self.shape).transpose(0, *(a + 1 for a in axes)).reshape(units, *self.y.shape)
        ]
