"""Tracing a loop's body with all its derivatives, and then improving its calls of the compiled kernels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.core

from simplenn_jax.kernels import blocks, packing


def rewritten(body: Callable[..., Any], *example: Any, repeats: bool) -> Callable[..., Any]:
    """`body`, for arguments like `example`. If it `repeats`, kernels that it closes over are packed now."""
    traced, shapes = jax.make_jaxpr(body, return_shape=True)(*example)
    equations = blocks.joined(traced.jaxpr)
    outside = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
    if repeats:
        equations, outside = packing.packed_once(equations, outside)
    if equations == list(traced.jaxpr.eqns):
        return body
    jaxpr = traced.jaxpr.replace(constvars=list(outside), eqns=equations)

    def run(*arguments: Any) -> Any:
        results = jax.core.eval_jaxpr(jaxpr, list(outside.values()), *jax.tree.leaves(arguments))
        return jax.tree.structure(shapes).unflatten(results)

    return run
