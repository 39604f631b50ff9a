"""Flax linen and NNX."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx
from jax import Array

from simplenn_jax.base.errors import InputError, notice
from simplenn_jax.base.trees import PyTree
from simplenn_jax.models.wrapping.wrapped import Adapter, completed, real_part


def adapt_linen(module: Any, variables: Any) -> Adapter:
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise InputError("a linen module needs its variables: wrap(module, module.init(key, x))")
    state = [name for name in variables if name != "params"]

    def run(params: PyTree, x: Array, key: Array | None, keywords: dict[str, bool]) -> tuple[Array, PyTree]:
        # Flax draws from the stream "params" for any stream that is not given.
        streams = None if key is None else {"params": key}
        return module.apply(completed(variables, params), x, rngs=streams, mutable=state, **keywords)

    return Adapter(dict(real_part(variables)), run, lambda params: completed(variables, params))


def _fixed_normalisations(module: Any) -> list[Any]:
    return [part for _, part in nnx.iter_graph(module) if getattr(part, "use_running_average", None) is True]


def adapt_nnx(module: Any, variables: Any) -> Adapter:
    if variables is not None:
        raise InputError("an NNX module holds its own variables, so give wrap none")
    kinds = nnx.Param, nnx.BatchStat, nnx.RngKey, ...
    _, weights, statistics, streams, rest = nnx.split(nnx.clone(module), *kinds)
    states, definitions = {"params": weights, "batch_stats": statistics}, {}
    for training in (False, True):
        copy = nnx.clone(module)
        fixed = _fixed_normalisations(copy)
        copy.train() if training else copy.eval()
        for layer in fixed:
            layer.use_running_average = True
        definitions[training] = nnx.graphdef(copy)

    def plain(states: Mapping[str, Any]) -> dict[str, PyTree]:
        return {name: real_part(nnx.to_pure_dict(state)) for name, state in states.items() if state}

    def rebuilt(params: PyTree, key: Array | None = None) -> Any:
        filled, keys, others = jax.tree.map(lambda leaf: leaf, (states, streams, rest))  # New variables.
        for name, part in params.items():
            nnx.replace_by_pure_dict(filled[name], completed(nnx.to_pure_dict(filled[name]), part))
        if key is not None:
            old, tree = jax.tree.flatten(keys)
            keys = tree.unflatten(
                [jax.random.split(jax.random.fold_in(key, i), k.shape) for i, k in enumerate(old)]
            )
        return nnx.merge(definitions[key is not None], *filled.values(), keys, others)

    def run(params: PyTree, x: Array, key: Array | None, keywords: dict[str, bool]) -> tuple[Array, PyTree]:
        model = rebuilt(params, key)
        z = model(x, **keywords)
        return z, plain({"batch_stats": nnx.state(model, nnx.BatchStat)})

    if fixed := _fixed_normalisations(module):
        notice(f"{len(fixed)} layers keep their statistics; to renew those, call the module's train() first")
    return Adapter(plain(states), run, rebuilt, keeps_statistics=bool(fixed))
