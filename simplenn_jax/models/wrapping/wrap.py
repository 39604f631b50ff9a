"""The one door for a library's module."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.instances import packed
from simplenn_jax.base.trees import PyTree, dtype_of
from simplenn_jax.models.wrapping.wrapped import Wrapped

# The package of a module's base class, and the file and function that adapt it.
_ADAPTERS = {
    "flax.linen": ("flax_modules", "adapt_linen"),
    "flax.nnx": ("flax_modules", "adapt_nnx"),
    "equinox": ("equinox_modules", "adapt_equinox"),
}


def wrap(module: Any, variables: Any = None, train_flag: str | None = None) -> tuple[Wrapped, PyTree]:
    """A Flax or Equinox module as a model for `Objective`, and its `params`, which hold its state too.

    `model.unwrap(params)` gives the library's own object back. The module itself is never changed.

    Args:
        variables: For linen, what `init` returned. For Equinox, the module's `State`, if it has one.
        train_flag: A keyword of the module's call that is True in training, such as "train". For one
            that is False in training, write "not deterministic".
    """
    bases = [f"{base.__module__}." for base in type(module).__mro__]
    found = [names for package, names in _ADAPTERS.items() if any(b.startswith(f"{package}.") for b in bases)]
    if not found or not callable(module):
        raise InputError(
            f"wrap takes a callable module of Flax linen, Flax NNX or Equinox, not {type(module).__name__}; "
            "Objective takes a plain function apply(params, x) as it is"
        )
    file, function = found[0]
    params, run, unwrap, keeps_statistics = getattr(
        importlib.import_module(f"{__package__}.{file}"), function
    )(module, variables)
    if not jax.tree.leaves(params.get("params")):
        raise InputError("the module has no weights")

    def keywords(training: bool) -> dict[str, bool]:
        return (
            {train_flag.removeprefix("not "): training != train_flag.startswith("not ")} if train_flag else {}
        )

    def predict(params: PyTree, x: Array) -> Array:
        return run(params, x, None, keywords(False))[0]

    def train(params: PyTree, x: Array, key: Array) -> tuple[Array, PyTree]:
        z, state = run(params, x, key, keywords(True))
        return packed(z), state

    # Flax keeps its statistics in float32, whatever the weights are.
    params = jax.tree.map(jnp.asarray, params)
    state = {name: part for name, part in params.items() if name != "params"}
    params |= jax.tree.map(lambda leaf: leaf.astype(dtype_of(params["params"])), state)
    return Wrapped(predict, train, unwrap, keeps_statistics), params
