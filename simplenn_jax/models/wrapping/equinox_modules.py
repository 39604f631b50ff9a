"""Equinox, whose modules are written for one instance."""

import inspect
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.instances import length
from simplenn_jax.base.trees import PyTree
from simplenn_jax.models.wrapping.wrapped import Adapter, completed, real_part

# After so many updates, Equinox corrects its running means for their start by nothing.
_MANY_UPDATES = 2**30


def _parts(module: Any, kind: type) -> list[Any]:
    return [
        leaf
        for leaf in jax.tree.leaves(module, lambda node: isinstance(node, kind))
        if isinstance(leaf, kind)
    ]


def _marked(state: Any, norms: list[Any], training: bool) -> Any:
    """Makes each layer take only its batch's statistics in training, and else the state's as they are."""
    for norm in norms:
        if norm.mode == "batch":
            counter = state.get(norm.batch_counter)
            state = state.set(norm.batch_counter, counter * 0 + _MANY_UPDATES)
            continue
        state = state.set(norm.ema_first_time_index, jnp.array(training and not norm.inference))
        if training and not norm.inference:
            state = state.set(
                norm.ema_state_index, jax.tree.map(jnp.zeros_like, state.get(norm.ema_state_index))
            )
    return state


def adapt_equinox(module: Any, state: Any) -> Adapter:
    if not isinstance(state, eqx.nn.State if _parts(module, eqx.nn.StateIndex) else eqx.nn.State | None):
        raise InputError("give an Equinox module with state as wrap(*eqx.nn.make_with_state(Module)(...))")
    norms = _parts(module, eqx.nn.BatchNorm)
    names = {
        name
        for n in norms
        for name in (n.axis_name if isinstance(n.axis_name, tuple | list) else [n.axis_name])
    }
    if len(names) > 1:
        raise InputError(
            f"the BatchNorm layers must share one axis_name, and not have {sorted(map(str, names))}"
        )
    keyed, axis = inspect.signature(module).parameters.get("key"), next(iter(names), None)

    def rebuilt(params: PyTree, training: bool) -> tuple[Any, Any]:
        model = eqx.nn.inference_mode(completed(module, params["params"]), not training)
        if any(norm.inference for norm in norms):
            modes = [norm.inference or not training for norm in norms]
            model = eqx.tree_at(lambda m: [n.inference for n in _parts(m, eqx.nn.BatchNorm)], model, modes)
        return model, state and _marked(completed(state, params["state"]), norms, training)

    def run(params: PyTree, x: Array, key: Array | None, keywords: dict[str, bool]) -> tuple[Array, PyTree]:
        model, old = rebuilt(params, key is not None)

        def one(x: Array, key: Array) -> tuple[Array, Any]:
            given = keywords | ({"key": key} if keyed else {})
            return (model(x, **given), None) if old is None else model(x, old, **given)

        keys = jax.random.split(jax.random.key(0) if key is None else key, length(x))
        z, new = jax.vmap(one, out_axes=(0, None), axis_name=axis)(x, keys)
        return z, None if key is None else {"state": new}

    def unwrap(params: PyTree) -> Any:
        model, settled = rebuilt(params, False)
        return model if state is None else (model, settled)

    return Adapter(
        {"params": real_part(module)} | ({} if state is None else {"state": real_part(state)}), run, unwrap
    )
