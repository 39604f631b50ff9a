"""Recognising a problem that was given in Python, whose model and loss cannot be written down.

Each function is known by its results on a few instances. Unlike a trace, those outlast a version of JAX.
"""

import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simplenn_jax.base.compiling import call
from simplenn_jax.base.instances import instance_of, length, rows_at, with_floats_as
from simplenn_jax.base.mapped import blocks
from simplenn_jax.base.trees import PyTree, by_path, dtype_of, replaced
from simplenn_jax.kernels.vectors import dot
from simplenn_jax.objective.augment import takes_targets
from simplenn_jax.objective.examples import Instances
from simplenn_jax.objective.objective import Objective, loss_of, model_of
from simplenn_jax.solvers import transformations
from simplenn_jax.solvers.any_optax import Optax
from simplenn_jax.solvers.solver import Solver

_PROJECTIONS, _TOLERANCE = 8, 1e-3


def describe_arrays(instances: Instances) -> dict[str, Any]:
    arrays = jax.tree.leaves(instances)
    digest = hashlib.sha256(repr([(array.shape, array.dtype.str) for array in arrays]).encode())
    for array in arrays:
        for part in blocks(array):
            digest.update(np.ascontiguousarray(array[part]).data)
    return {"sha256": digest.hexdigest(), "count": length(instances), "source": None}


def _results(objective: Objective, params: PyTree, x: PyTree, y: PyTree) -> dict[str, PyTree]:
    model, augment = model_of(objective), objective.augment
    keys = jax.random.split(jax.random.key(0), length(x))
    x = model.as_inputs(x, dtype_of(params))
    y = with_floats_as(y, dtype_of(params))
    z = model.scores(model.prepare(params), x, keys)
    augmented = x if augment is None else jax.vmap(augment)(*(keys, x, y)[: 2 + takes_targets(augment)])
    return {"model": z, "loss": jax.vmap(loss_of(objective))(z, y), "augmentation": augmented}


def _updates(transformation: Any, params: PyTree) -> Array:
    """Of a few steps on the function |params|^2."""

    def value(params: PyTree) -> Array:
        return dot(params, params)

    def step(memory: Any, weights: PyTree) -> tuple[Any, Array]:
        f, gradient = jax.value_and_grad(value)(weights)
        updates, memory = transformations.update(transformation, gradient, memory, weights, f, value)
        return memory, jnp.concatenate([leaf.ravel()[:64] for leaf in jax.tree.leaves(updates)])

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        weights = jax.tree.map(lambda leaf: jnp.stack([leaf, -leaf / 2, 2 * leaf]), params)
        return jax.lax.scan(step, transformations.init(transformation, params), weights)[1]


def _projected(tree: PyTree) -> list[float]:
    values = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=float)
    values = np.nan_to_num(values, posinf=0, neginf=0)
    random = np.random.RandomState(0)  # NumPy promises that its stream never changes.
    return [float(values @ random.normal(size=len(values))) for _ in range(_PROJECTIONS)]


def fingerprint(
    objective: Objective, solver: Solver, params: PyTree, key: Array, x: PyTree, y: PyTree
) -> dict[str, Any]:
    model, leaves, random = model_of(objective), by_path(params), np.random.RandomState(0)
    rows = np.arange(model.group if model.group > 1 else 8) % length(x)
    held = model.held(jax.eval_shape(model.prepare, params), model.batch_like(params, instance_of(x), 1))
    # Weights that start at zero would hide all that comes before them.
    moved = {
        path: leaf
        if leaf.any() or path in held
        else (0.1 * random.normal(size=leaf.shape)).astype(leaf.dtype)
        for path, leaf in leaves.items()
    }
    results = call(_results, objective, replaced(params, moved), *rows_at((x, y), rows), once=True)
    if isinstance(solver, Optax):
        updates = functools.partial(_updates, solver.transformation)
        results["optax transformation"] = call(updates, replaced(params, moved), once=True)
    order = ("model", "loss", "augmentation", "optax transformation")
    sample = np.concatenate([np.ravel(leaf)[:64] for leaf in leaves.values()])
    return {
        "shapes": {path: list(leaf.shape) for path, leaf in leaves.items()},
        "key": jax.random.key_data(key).tolist(),
        "results": {"first weights": _projected(sample)}
        | {name: _projected(results[name]) for name in order if name in results},
    }


def changes_of_problem(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Only the first difference of the functions is named, because the later ones follow from it."""
    if not old or not new:
        return []
    changes = [] if old["key"] == new["key"] else ["the key is another"]
    for path in old["shapes"] | new["shapes"]:
        before, now = (problem["shapes"].get(path, "missing") for problem in (old, new))
        if before != now:
            return [*changes, f"the model is another: its weight {path} was {before}, and is now {now}"]
    for name, before in old["results"].items():
        if np.linalg.norm(np.subtract(before, new["results"][name])) > _TOLERANCE * np.linalg.norm(before):
            same = "are not the same" if name == "first weights" else "is another: it gives other results"
            return [*changes, f"the {name} {same}"]
    return changes
