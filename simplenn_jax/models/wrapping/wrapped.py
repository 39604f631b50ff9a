"""What every wrapped module is: a function with a mode for training, whose state travels in `params`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simplenn_jax.base.compiling import is_tracing
from simplenn_jax.base.errors import InputError
from simplenn_jax.base.trees import PyTree, by_path, replaced
from simplenn_jax.models.discovery.discovered import Discovered
from simplenn_jax.models.discovery.tracing import Forward
from simplenn_jax.models.function import Function


class Adapter(NamedTuple):
    """A library's module. In `params` the weights are under "params", and any other entry is state."""

    params: dict[str, PyTree]
    # run(params, x, key or None in prediction, keywords) gives the outputs and the new state.
    run: Callable[[PyTree, Array, Array | None, dict[str, bool]], tuple[Array, PyTree]]
    unwrap: Callable[[PyTree], Any]
    keeps_statistics: bool = False  # Whether a normalisation was built to keep the statistics that it has.


def is_real(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.complexfloating):
        raise InputError(
            f"the module has a complex array of shape {leaf.shape}, and the solvers move only real weights; "
            "store its real and imaginary parts as two arrays"
        )
    return isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)


def real_part(tree: PyTree) -> PyTree:
    """`tree` with None for whatever has no derivative, such as a counter."""
    return jax.tree.map(lambda leaf: leaf if is_real(leaf) else None, tree)


def completed(whole: PyTree, part: PyTree) -> PyTree:
    """The inverse of `real_part`."""
    return replaced(whole, by_path(part))


@dataclasses.dataclass(frozen=True)
class Wrapped(Function):
    """What `wrap` gives. `model(params, x)` predicts for a batch."""

    _training: Forward
    _unwrap: Callable[[PyTree], Any]
    _keeps_statistics: bool

    hint = "if its call takes a keyword that turns on training, name that in wrap's train_flag"

    def __call__(self, params: PyTree, x: Array) -> Array:
        """Compiled, because `metrics` calls it for every record, and a module is slow to run step by step."""
        # `call` would keep a program for each trial's module, among the 48 that the solvers' programs share.
        return (self.apply if is_tracing(params, x) else jax.jit(self.apply))(params, x)

    def unwrap(self, params: PyTree) -> Any:
        """The library's own object with these weights and statistics, ready for inference."""
        return self._unwrap(jax.tree.map(jnp.asarray, params))

    def forward(self, training: bool) -> Forward:
        return self._training if training else super().forward(training)

    def is_state(self, path: str) -> bool:
        return not path.startswith("params.")

    def on_interaction(self) -> str:
        return f"the module's instances affect one another even in prediction; {self.hint}"

    def doubts(self, model: Discovered, params: PyTree) -> list[str]:
        if model.unmeasured:
            paths = ", ".join(model.unmeasured)
            return [f"only the statistics of batch normalisation are updated, and not {paths}"]
        if "batch_stats" in params and not model.is_random and not self._keeps_statistics:
            return [f"the module has batch statistics, but never takes them from a batch; {self.hint}"]
        return []
