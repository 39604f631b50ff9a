"""A model's sites: the places where weights enter linearly, and nowhere else."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.base.trees import PyTree, Shape, by_path, dtype_of, shapes_of
from simplenn_jax.models.protocol import Layout, Linear, Predictor, Role, just_apply


class Site(NamedTuple):
    name: str  # As the profile shows it.
    number: int  # Its place among the model's calls of `visit`.
    operation: Linear
    paths: PyTree  # Shaped like the operation's weights, with the key path of each.
    input_shape: Shape  # Of one instance.
    output_shape: Shape  # Of one instance, after any fused pooling.
    roles: dict[str, Role]  # Of its weights, by key path.

    def weights(self, leaves: Mapping[str, Any]) -> PyTree:
        """This site's part of `by_path(params)`."""
        return jax.tree.map(leaves.__getitem__, self.paths)


class Anatomy(NamedTuple):
    sites: tuple[Site, ...]
    others: tuple[str, ...]  # The key paths of the weights that no site accounts for.
    held: tuple[str, ...]  # Those of the leaves that are state, such as running statistics.
    roles: dict[str, Role]  # Of every weight, by key path. One that several sites use has its first role.


@functools.lru_cache(maxsize=64)
def _anatomy(model: Predictor, tree: Any, leaves: Any, instance: jax.ShapeDtypeStruct) -> Anatomy:
    prepared, found, numbers = jax.eval_shape(model.prepare, tree.unflatten(leaves)), [], itertools.count()
    held: list[str] = []
    given = by_path(tree.unflatten(leaves))

    def without_sites(prepared: PyTree, x: Array) -> Array:
        held.extend(model.held(prepared, x))
        path_of = {id(leaf): path for path, leaf in by_path(prepared).items()}

        def visit(name: str, operation: Linear, weights: PyTree, x: Array) -> Array:
            number = next(numbers)
            if not all(id(leaf) in path_of for leaf in jax.tree.leaves(weights)):
                return just_apply(name, operation, weights, x)
            y = jax.eval_shape(functools.partial(just_apply, name, operation), weights, x)
            paths = jax.tree.map(lambda leaf: path_of[id(leaf)], weights)
            roles = operation.roles(jax.tree.map(given.__getitem__, paths))
            named = dict(zip(jax.tree.leaves(paths), roles, strict=True))
            found.append(Site(name, number, operation, paths, x.shape[1:], y.shape[1:], named))
            return jnp.zeros_like(y)

        return model.scores(prepared, x, None, visit)

    # A weight that is still read once the sites are cut out also enters in some other way.
    jaxpr = jax.make_jaxpr(without_sites)(prepared, instance).jaxpr
    read = {id(variable) for equation in jaxpr.eqns for variable in equation.invars}
    paths = list(by_path(prepared))
    elsewhere = {path for path, variable in zip(paths, jaxpr.invars, strict=False) if id(variable) in read}
    while mixed := [site for site in found if elsewhere.intersection(jax.tree.leaves(site.paths))]:
        elsewhere.update(jax.tree.leaves([site.paths for site in mixed]))
        found = [site for site in found if site not in mixed]
    covered = {path: role for site in reversed(found) for path, role in site.roles.items()}
    others: dict[str, Role] = {
        path: Layout.usual(leaf.shape) if sum(size > 1 for size in leaf.shape[:-1]) else "vector"
        for path, leaf in given.items()
        if path not in {*covered, *held}
    }
    return Anatomy(tuple(found), tuple(others), tuple(held), covered | others)


def anatomy(model: Predictor, params: PyTree, instance: Any) -> Anatomy:
    """`instance` has the shape and dtype of one input. It and `params` may be abstract."""
    leaves, tree = jax.tree.flatten(shapes_of(params))
    batch = jax.ShapeDtypeStruct((1, *instance.shape), model.input_dtype(instance.dtype, dtype_of(params)))
    return _anatomy(model, tree, tuple(leaves), batch)
