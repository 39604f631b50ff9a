"""A user's `apply(params, x)` as a model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.trees import PyTree, Shape, dtype_of
from simplenn_jax.models.protocol import Predictor, Visit, just_apply


@dataclasses.dataclass(frozen=True)
class Function(Predictor):
    apply: Callable[[PyTree, Array], Any]

    def scores(
        self, prepared: PyTree, x: Array, keys: Array | None = None, visit: Visit = just_apply
    ) -> Array:
        with jax.named_scope("feedforward"):
            return self.apply(prepared, x)

    def output_shape(self, params: PyTree, x: Any) -> Shape:
        shape: Shape = ()
        for n in (2, 3):  # Two sizes, so that a fixed axis cannot pass for the batch.
            batch = jax.ShapeDtypeStruct((n, *x.shape[1:]), self.input_dtype(x.dtype, dtype_of(params)))
            try:
                z = jax.eval_shape(self.apply, params, batch)
            except (TypeError, ValueError) as error:
                raise InputError(f"the model fails on a batch of shape {batch.shape}: {error}") from error
            if not isinstance(z, jax.ShapeDtypeStruct) or z.shape[:1] != (n,):
                got = jax.tree.map(lambda leaf: leaf.shape, z)
                raise InputError(
                    f"for a batch of shape {batch.shape} the model must give ({n}, ...), not {got}"
                )
            shape = z.shape[1:]
        return shape


def as_predictor(model: Any) -> Predictor:
    if not isinstance(model, Predictor) and not callable(model):
        raise InputError(f"the model must be a Network or a function apply(params, x), not {model!r}")
    return model if isinstance(model, Predictor) else Function(model)
