"""Finding the leaves of `params` that no gradient reaches. The regulariser alone would take them to zero."""

from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import partial_eval

from simplenn_jax.base.trees import PyTree, by_path


def constants_of(outputs: Callable[..., Any], params: PyTree, *others: Any) -> frozenset[str]:
    """The key paths of leaves that `outputs(params, *others)` leaves unused, or uses under `stop_gradient`.

    The arguments may be abstract.
    """

    def tangent(v: PyTree, params: PyTree, *others: Any) -> Any:
        _, push = jax.linearize(lambda params: outputs(params, *others), params)
        return push(v)

    jaxpr = jax.make_jaxpr(tangent)(params, params, *others).jaxpr
    _, is_used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return frozenset(path for path, used in zip(by_path(params), is_used, strict=False) if not used)
