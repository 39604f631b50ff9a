"""What the rest of the package asks of a model: its outputs, and the places where weights enter linearly."""

import abc
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simplenn_jax.base.instances import Packing, batch_of
from simplenn_jax.base.trees import PyTree, Shape, dtype_of


class Layout(NamedTuple):
    """How a weight holds a (fan-in, fan-out) matrix, once it is reshaped to `shape`."""

    shape: Shape
    inputs: tuple[int, ...]  # The axes that count the rows, the slowest first.
    outputs: tuple[int, ...]  # Those that count the columns. Any axis that is in neither has length 1.

    @staticmethod
    def usual(shape: Shape) -> "Layout":
        return Layout(shape, tuple(range(len(shape) - 1)), (len(shape) - 1,))

    @property
    def fan_out(self) -> int:
        return math.prod(self.shape[axis] for axis in self.outputs)

    @property
    def _order(self) -> list[int]:
        used = [*self.inputs, *self.outputs]
        return [*used, *(axis for axis in range(len(self.shape)) if axis not in used)]

    def matrix(self, weight: Array) -> Array:
        return weight.reshape(self.shape).transpose(self._order).reshape(-1, self.fan_out)

    def weight(self, matrix: Array, shape: Shape) -> Array:
        """The inverse of `matrix`, for a weight of `shape`."""
        turned = matrix.reshape([self.shape[axis] for axis in self._order])
        return turned.transpose(np.argsort(self._order).tolist()).reshape(shape)


# A weight is a matrix; a bias, whose size is that of the outputs; or a vector, whose entries are about 1.
Role = Layout | Literal["bias", "vector"]


class Linear:
    """An operation that is linear in its weights, which may be any pytree of arrays."""

    def product(self, weights: PyTree, x: Array) -> Array:
        """The output for a batch."""
        raise NotImplementedError

    def linear(self, weights: PyTree, x: Array, winners: Array | None) -> tuple[Array, Array | None]:
        """The output, and the winners of any fused pooling. Given `winners`, it uses those."""
        return self.product(weights, x), None

    def prepare(self, params: PyTree, shape: Shape) -> PyTree:
        """A linear map to the weights that `linear` takes for inputs of `shape`. It keeps their key paths."""
        return params

    def roles(self, weights: PyTree) -> Sequence[Role]:
        """For each leaf of `weights`."""
        return [Layout.usual(leaf.shape) if leaf.ndim > 1 else "bias" for leaf in jax.tree.leaves(weights)]

    @property
    def kronecker_groups(self) -> int:
        """Into how many groups its outputs fall that each read other inputs."""
        return 1

    def kronecker_inputs(self, x: Array) -> Array | None:
        """The rows (n, positions, fan-in) that its matrix multiplies; None if it has no such matrix."""
        return None

    def kronecker_outputs(self, cotangent: Array, winners: Array | None) -> Array:
        """The derivative by those products, (n, positions, fan-out)."""
        return cotangent.reshape(len(cotangent), -1, cotangent.shape[-1])


# visit(name, operation, weights, x) gives the operation's output.
Visit = Callable[[str, Linear, PyTree, Array], Array]


def just_apply(name: str, operation: Linear, weights: PyTree, x: Array) -> Array:
    return operation.linear(weights, x, None)[0]


class Selective(NamedTuple):
    """A visit for some sites only. The others may be fused with what follows them."""

    wants: Callable[[Linear, PyTree], bool]
    visit: Visit

    def __call__(self, name: str, operation: Linear, weights: PyTree, x: Array) -> Array:
        return (self.visit if self.wants(operation, weights) else just_apply)(name, operation, weights, x)


def is_watched(visit: Visit, operation: Linear, weights: PyTree) -> bool:
    """Whether `visit` does more than apply the operation."""
    return visit.wants(operation, weights) if isinstance(visit, Selective) else visit is not just_apply


def fitting_chunk(activations: int, weights: int, cpu: bool) -> int:
    """Instances whose activations fit a core's cache, or enough of them to fill an accelerator."""
    # Each chunk reads every weight and adds a whole gradient, so many weights need many instances.
    amortising = weights // 2**13 if weights < 2**18 else 64
    fitting = max((2**20 if cpu else 2**28) // activations, min(amortising, 2**25 // activations), 4)
    return min(1 << (fitting.bit_length() - 1), 256 if cpu else 2048)


class Piece(NamedTuple):
    """Parts of a batch whose outputs can be differentiated apart from one another."""

    outputs: Callable[[PyTree, PyTree], Array]  # From `params` and one part, as a vector.
    parts: PyTree  # With a leading axis over them.


class Predictor(abc.ABC):
    """A hashable description of a function. Its weights travel apart from it, and are known by key path."""

    @abc.abstractmethod
    def scores(
        self, prepared: PyTree, x: PyTree, keys: Array | None = None, visit: Visit = just_apply
    ) -> Array:
        """The outputs that the loss takes. `keys` holds a key per instance in training, and is else None.

        Each `Linear` operation runs through `visit`, which is how curvature is collected.
        """

    @abc.abstractmethod
    def output_shape(self, params: PyTree, x: Any) -> Shape:
        """Of one instance. Raises InputError where the weights or the batch `x` do not fit the model."""

    def for_inputs(self, params: PyTree, x: Any, group: int) -> "Predictor":
        """The model to run for weights like `params` and batches like `x`, with any groups of this size."""
        return self

    def pieces(self, x: PyTree, keys: Array | None) -> list[Piece]:
        """An instance's outputs are its share of each piece's, one after another. A part is one group."""
        size = 1 if keys is None else self.group
        groups = jax.tree.map(lambda array: array.reshape(-1, size, *array.shape[1:]), (x, keys))
        return [Piece(lambda params, group: self.scores(self.prepare(params), *group).ravel(), groups)]

    def prepare(self, params: PyTree) -> PyTree:
        """What `scores` takes in place of `params`: linear in them, and computed once per pass."""
        return params

    def input_dtype(self, given: Any, weights: Any) -> Any:
        """Integer inputs may be indices, so by default they stay as they are."""
        return weights if jnp.issubdtype(given, jnp.floating) else jax.dtypes.canonicalize_dtype(given)

    def batch_like(self, params: PyTree, instance: PyTree, count: int) -> PyTree:
        """The shapes and dtypes of `count` such inputs, as they reach `scores`."""
        return jax.tree.map(
            lambda leaf: leaf.update(dtype=self.input_dtype(leaf.dtype, dtype_of(params))),
            batch_of(instance, count),
        )

    def as_inputs(self, x: PyTree, weights: Any) -> PyTree:
        return jax.tree.map(lambda array: array.astype(self.input_dtype(array.dtype, weights)), x)

    @property
    def packing(self) -> Packing | None:
        """How the outputs of `scores` stand for a pytree, if they do. It is known after `for_inputs`."""
        return None

    @property
    def is_random(self) -> bool:
        """Whether the outputs depend on `keys`."""
        return False

    @property
    def has_forward_mode(self) -> bool:
        """Whether JAX can multiply its Jacobian by a vector."""
        return True

    @property
    def calls_lapack(self) -> bool:
        """Whether it factorises matrices. On several CPU devices, that can deadlock with the all-reduce."""
        return False

    @property
    def group(self) -> int:
        """How many instances in a row share statistics in training; 1 if none affects another."""
        return 1

    def in_groups(self, size: int) -> "Predictor":
        """The same model with groups of `size`, if it has groups."""
        return self

    def held(self, prepared: PyTree, x: Any) -> Collection[str]:
        """The key paths of the leaves that are state and not weights. It may only be traced."""
        return ()

    def statistics(self, prepared: PyTree, x: Array, keys: Array | None) -> dict[str, Array]:
        """For each running statistic, by key path, its value in the group of each instance."""
        return {}

    def chunk_size(self, cpu: bool) -> int:
        """How many instances a device best works on at once."""
        return 64 if cpu else 1024

    def balanced(self, params: PyTree, *others: PyTree) -> Sequence[PyTree]:
        """Weights of a lower norm that give the same function, and `others` rescaled alike."""
        return params, *others
