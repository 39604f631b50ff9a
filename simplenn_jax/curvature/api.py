"""The Gauss-Newton matrix of a user's plain arrays, also inside `jax.jit`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from simplenn_jax.base.compiling import call
from simplenn_jax.base.errors import check_choice
from simplenn_jax.base.trees import PyTree
from simplenn_jax.config.solvers import PRODUCTS
from simplenn_jax.curvature.products import GaussNewton, build, multiply
from simplenn_jax.objective.api import on_arrays
from simplenn_jax.objective.examples import Instances
from simplenn_jax.objective.objective import Objective

_BUILDERS = {form: functools.partial(build, form=form) for form in PRODUCTS}


def _multiply(matrix: GaussNewton, v: PyTree) -> PyTree:
    return call(multiply, matrix, v, backend=matrix.data.execution.backend)


def gauss_newton(
    objective: Objective,
    params: PyTree,
    x: Any,
    y: Any = None,
    jacobian: bool = False,
    *,
    product: str | None = None,
    key: Array | None = None,
    weights: Any = None,
) -> Callable[[PyTree], PyTree]:
    """The map v -> mean of J'BJv, without regulariser or damping. It is a pytree, so `jit` can take it.

    `jacobian=True` stores the Jacobian; otherwise the model is linearised once. `product` names the
    form instead: "stored", "linearised", or "recomputed", which keeps nothing between products.
    `x`, `y`, `key` and `weights` are as for `value_and_grad`.
    """
    form = product or ("stored" if jacobian else "linearised")
    check_choice("product", form, PRODUCTS)
    return jax.tree_util.Partial(
        _multiply, on_arrays(_BUILDERS[form], objective, params, Instances(x, y, weights), key)
    )
