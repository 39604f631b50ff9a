"""Letting a sweep's trials share programs, although each one builds its functions anew.

JAX knows a function by its identity. We know it by the program of its value and its gradient, which holds all
its constants and custom rules, and put an earlier trial's function in the place of an equal one.
"""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.base.compiling import compiling
from simplenn_jax.base.instances import batch_of, instance_of, with_floats_as
from simplenn_jax.base.trees import PyTree, dtype_of
from simplenn_jax.kernels.vectors import dot
from simplenn_jax.models.function import Function, as_predictor
from simplenn_jax.models.network.network import Network
from simplenn_jax.objective.augment import Augment, augmented
from simplenn_jax.objective.examples import Instances
from simplenn_jax.objective.objective import Objective
from simplenn_jax.solvers import transformations
from simplenn_jax.solvers.any_optax import Optax
from simplenn_jax.solvers.solver import Solver

_MOST_KNOWN = 16


def _shared(known: dict[str, Any], value: Any, probe: Callable[..., Any], *arguments: Any) -> Any:
    """An earlier value for which `probe` was the same program, or else `value`."""
    if any(value == earlier for earlier in list(known.values())):
        return value
    try:
        with compiling():
            lowered = jax.jit(probe).lower(*arguments)
    except Exception:  # The run's own checks will name the cause.
        return value
    text = f"{lowered.in_tree} {lowered.out_tree} {lowered.as_text()}"
    if "callback" in text:  # It would not show what the host does.
        return value
    for oldest in list(known)[:-_MOST_KNOWN]:
        known.pop(oldest, None)
    return known.setdefault(hashlib.sha256(text.encode()).hexdigest(), value)


def objective_as_before(
    known: dict[str, Any], objective: Objective, params: PyTree, given: Instances
) -> Objective:
    model, loss, augment = as_predictor(objective.model), objective.loss, objective.augment

    def outputs(params: PyTree, x: PyTree, key: Array) -> tuple[PyTree, PyTree]:
        if not isinstance(model, Function):
            return [model.scores(model.prepare(params), x)], None
        in_training, state = model.forward(True)(params, x, key)
        return [model(params, x), in_training], state

    def probe(params: PyTree, x: PyTree, y: PyTree, key: Array) -> dict[str, Any]:
        x, y = model.as_inputs(x, dtype_of(params)), with_floats_as(y, dtype_of(params))
        z, pull, state = jax.vjp(lambda params: outputs(params, x, key), params, has_aux=True)
        rows = jnp.arange(2, dtype=jnp.int32)
        return {
            type(model).__name__: (z, pull(z), state),
            "loss": jax.vmap(jax.value_and_grad(loss))(z[0], y) if callable(loss) else None,
            "augment": augment and augmented(augment, jax.random.split(key), x, y, rows, None),
        }

    # What is compared by value needs no stand-in, and may differ in ways that the probe does not show.
    functions = {"model": objective.model, "loss": loss, "augment": augment}
    is_plain = {
        "model": isinstance(model, Network),
        "loss": not callable(loss),
        "augment": isinstance(augment, Augment | None),
    }
    functions = {name: function for name, function in functions.items() if not is_plain[name]}
    if not functions:
        return objective
    x, y = batch_of(instance_of((given.x, given.y)), 2)
    earlier = _shared(known, functions, probe, params, x, y, jax.random.key(0))
    return dataclasses.replace(objective, **earlier) if earlier.keys() == functions.keys() else objective


def solver_as_before(known: dict[str, Any], solver: Solver, params: PyTree) -> Solver:
    if not isinstance(solver, Optax):
        return solver

    def probe(params: PyTree, memory: Any, gradient: PyTree, f: Array) -> Any:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            first = transformations.init(solver.transformation, params)
            return first, transformations.update(
                solver.transformation, gradient, memory, params, f, lambda p: dot(p, p)
            )

    memory = jax.eval_shape(lambda params: transformations.init(solver.transformation, params), params)
    f = jnp.zeros((), dtype_of(params))
    return dataclasses.replace(
        solver, transformation=_shared(known, solver.transformation, probe, params, memory, params, f)
    )
