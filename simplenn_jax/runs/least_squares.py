"""Minimising a sum of terms of squared residuals."""

import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from simplenn_jax.base.compiling import call
from simplenn_jax.base.errors import InputError, check_choice, naming, warn
from simplenn_jax.base.instances import (
    as_arrays,
    check_finite,
    check_numbers,
    common_length,
    instance_of,
    length,
    shapes_text,
)
from simplenn_jax.base.trees import PyTree, by_path, dtype_of
from simplenn_jax.models.terms import Residual, Share, Terms, bundled
from simplenn_jax.objective.api import value_and_grad
from simplenn_jax.objective.checks import as_weights, relative_weights
from simplenn_jax.objective.objective import Objective
from simplenn_jax.runs.fit import fit
from simplenn_jax.solvers.levenberg_marquardt import LevenbergMarquardt
from simplenn_jax.solvers.solver import Solver
from simplenn_jax.solvers.status import Status
from simplenn_jax.training.evaluation import Metrics
from simplenn_jax.training.verdict import Fit

Term = tuple[Residual, PyTree]
# The name of a term that is given alone.
_ALONE = "residual"
# The most steps without a time limit, and with one.
_STEPS, _TIMED_STEPS = 10_000, 1_000_000


def _real_params(params: PyTree) -> PyTree:
    """An unknown coefficient may be typed as 1 or 0.5. It takes the precision of the arrays beside it."""
    params = jax.tree.map(lambda leaf: leaf if isinstance(leaf, numbers.Real) else as_weights(leaf), params)
    if not jax.tree.leaves(params):
        raise InputError("params holds no number")
    dtypes = [
        leaf.dtype for leaf in jax.tree.leaves(params) if isinstance(leaf, Array) and leaf.dtype.kind == "f"
    ]
    dtype = dtypes[0] if dtypes else jnp.result_type(float)

    def real(leaf: Any) -> Array:
        return jnp.asarray(leaf, leaf.dtype if isinstance(leaf, Array) and leaf.dtype.kind in "fc" else dtype)

    return jax.tree.map(real, params)


def _by_name(terms: Any) -> dict[str, Term]:
    named = terms if isinstance(terms, Mapping) else {_ALONE: terms}
    if not named:
        raise InputError("there is no term; give (residual, data), or a dict of such pairs")
    for name, term in named.items():
        if not isinstance(term, tuple | list) or len(term) != 2 or not callable(term[0]):
            raise InputError(f"the term {name!r} must be a pair (residual, data), with a function first")
    return {str(name): (term[0], term[1]) for name, term in named.items()}


def _checked_data(residual: Residual, data: PyTree, params: PyTree) -> PyTree:
    data = jax.tree.map(np.asarray, as_arrays(data))
    common_length({"data": data})
    check_numbers({"data": data})
    check_finite({"data": data})
    instance = instance_of(Terms(()).batch_like(params, instance_of(data), 1))
    try:
        found = jax.tree.leaves(jax.eval_shape(residual, params, instance))
    except Exception as error:  # The user's code may raise anything.
        raise InputError(
            f"the residual fails on one instance of shape {shapes_text(instance)}: {error}"
        ) from error
    if not sum(leaf.size for leaf in found) or not all(
        jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in found
    ):
        gives = ", ".join(f"{leaf.dtype} of shape {leaf.shape}" for leaf in found) or "nothing"
        raise InputError(
            f"the residual must give real numbers, but gives {gives}; split a complex one in two"
        )
    return data


def _bundles(terms: dict[str, Term], params: PyTree, weights: Any) -> dict[str, Share]:
    data, relative = {}, {}
    for name, (residual, instances) in terms.items():
        with naming(f"the term {name!r}"):
            data[name] = _checked_data(residual, instances, params)
    if weights is not None and not isinstance(weights, Mapping):
        if len(terms) > 1:
            raise InputError("with several terms, weights must be a dict by their names")
        weights = dict.fromkeys(terms, weights)
    for name, given in (weights or {}).items():
        check_choice("term in weights", name, terms)
        with naming(f"the term {name!r}"):
            relative[name] = relative_weights(as_arrays(given), length(data[name]))
    return bundled(data, relative)


@functools.lru_cache(maxsize=16)
def _squares(model: Terms) -> Any:
    """A function that gives each term's squared residuals, as (bundles, the term's instances in each)."""

    def of_bundle(params: PyTree, bundle: PyTree) -> dict[str, Array]:
        x = model.as_inputs(jax.tree.map(lambda array: array[None], bundle), dtype_of(params))
        found = model.by_term(params, x)
        return {name: jnp.sum(z.reshape(len(bundle[name].scale), -1) ** 2, 1) for name, z in found.items()}

    return lambda params, x: lax.map(
        functools.partial(of_bundle, params), x, batch_size=model.chunk_size(True)
    )


def _check_start(model: Terms, params: PyTree, x: dict[str, Share]) -> None:
    for name, squares in call(_squares(model), params, x).items():
        if len(bad := np.flatnonzero(~np.isfinite(np.asarray(squares).T))):
            raise InputError(
                f"the term {name!r}: at the first params, the residual of instance {bad[0]} (from 0) is NaN, "
                "infinite or too large to square"
            )


def _check_derivatives(model: Terms, params: PyTree, x: dict[str, Share]) -> None:
    """It compiles a program for each term, so it is only for finding the cause of a failure."""
    for term in model.residuals:
        _, gradient = value_and_grad(Objective(Terms((term,)), C=math.inf), params, {term[0]: x[term[0]]})
        for path, leaf in by_path(gradient).items():
            if not np.isfinite(leaf).all():
                raise InputError(
                    f"the term {term[0]!r}: at the first params, its derivative by {path or 'params'} is "
                    "NaN or infinite, as that of a square root or a norm is at 0"
                )


def _with_parts(model: Terms, x: dict[str, Share], metrics: Metrics | None) -> Metrics:
    def measured(params: PyTree) -> Any:
        own = metrics(params) if metrics else {}
        squares = call(_squares(model), params, x)
        parts = {f"f_{name}": np.asarray(part).sum() / len(part) for name, part in squares.items()}
        return {**parts, **own} if isinstance(own, Mapping) else own

    return measured


def least_squares(
    terms: Term | Mapping[str, Term],
    params: PyTree,
    solver: Solver | None = None,
    *,
    key: Array | None = None,
    steps: int | None = None,
    val: Term | Mapping[str, Term] | None = None,
    weights: Any = None,
    metrics: Metrics | None = None,
    **options: Any,
) -> Fit:
    """Minimise the sum, over the terms, of the mean of |residual(params, instance)|^2 over each term's data.

    It goes on until it converges or reaches `time_max`. Each record has a term's part of f as `f_NAME`.

    Args:
        terms: `(residual, data)`, or a dict of such pairs. `data` is a pytree of arrays with a common first
            axis. A residual gets one instance, and may differentiate a network to any order.
        params: Any pytree of arrays and numbers.
        solver: By default `LevenbergMarquardt()`.
        steps: By default 10,000, or a million with `time_max`.
        val: The same terms with other data.
        weights: A number for each instance of the term; for several terms, a dict by their names.
        options: The other keywords of `fit`.
    """
    named, params = _by_name(terms), _real_params(params)
    x = _bundles(named, params, weights)
    model = Terms(tuple((name, residual) for name, (residual, _) in named.items()))
    model = model.for_inputs(params, x, 1)
    _check_start(model, params, x)
    if val is not None:
        with naming("val"):
            held_out = _by_name(val)
            if {name: term[0] for name, term in held_out.items()} != dict(model.residuals):
                raise InputError("it must have the same terms, with the same functions")
            options["val"] = _bundles(held_out, params, None), None
    if steps is None:
        steps = _STEPS if options.get("time_max") in (None, math.inf) else _TIMED_STEPS
    found = fit(
        Objective(model, C=math.inf),
        solver or LevenbergMarquardt(),
        params,
        x,
        key=jax.random.key(0) if key is None else key,
        steps=steps,
        metrics=_with_parts(model, x, metrics),
        **options,
    )
    if found.status == Status.DIVERGED and not found.history:
        _check_derivatives(model, params, x)
    has_stalled = found.status in (Status.CONVERGED, Status.NO_DECREASE) and found.f > 0
    if has_stalled and dtype_of(params) == jnp.float32:
        warn(
            "the run ended at the precision of float32; to go further, call snn.configure(float64=True) "
            "first, and give float64 params"
        )
    return found
