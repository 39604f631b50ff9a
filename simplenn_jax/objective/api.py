"""The objective's derivatives for plain arrays. Both functions also work inside `jax.jit`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simplenn_jax.compiling import call
from simplenn_jax.errors import check_choice
from simplenn_jax.network.layer import PyTree
from simplenn_jax.objective import curvature, values
from simplenn_jax.objective.examples import from_arrays
from simplenn_jax.objective.objective import Objective, check_problem, mesh_of


def _checked(objective: Objective, params: PyTree, x: Any, y: Any) -> tuple[Any, ...]:
    x, y = (a if isinstance(a, jax.Array) else np.asarray(a) for a in (x, y))
    params = jax.tree.map(jnp.asarray, params)
    check_problem(objective, params, x, y)
    return objective, params, x, y


def _value_and_grad(objective: Objective, params: PyTree, x: Array, y: Array, key: Array | None) -> Any:
    return values.value_and_gradient(objective, params, from_arrays(mesh_of(objective), x, y), key)


def value_and_grad(
    objective: Objective, params: PyTree, x: Any, y: Any, *, key: Array | None = None
) -> tuple[Array, PyTree]:
    """f and its gradient. `y` holds class indices or float targets; `key` turns on dropout and augment."""
    return call(_value_and_grad, *_checked(objective, params, x, y), key)


def _build(form: str, objective: Objective, params: PyTree, x: Array, y: Array, key: Array | None) -> Any:
    return curvature.build(objective, params, from_arrays(mesh_of(objective), x, y), form, key)


_BUILDERS = {form: functools.partial(_build, form) for form in curvature.PRODUCTS}


def _multiply(matrix: curvature.GaussNewton, v: PyTree) -> PyTree:
    return call(curvature.multiply, matrix, v)


def gauss_newton(
    objective: Objective,
    params: PyTree,
    x: Any,
    y: Any,
    jacobian: bool = False,
    *,
    product: str | None = None,
    key: Array | None = None,
) -> Callable[[PyTree], PyTree]:
    """The map v -> mean of J'BJv, without regulariser or damping. It is a pytree, so `jit` can take it.

    `jacobian=True` stores the Jacobian; otherwise the model is linearised once. `product` names the
    form instead: "stored", "linearised", or "recomputed", which keeps nothing between products.
    """
    form = product or ("stored" if jacobian else "linearised")
    check_choice("product", form, curvature.PRODUCTS)
    return jax.tree_util.Partial(_multiply, call(_BUILDERS[form], *_checked(objective, params, x, y), key))
