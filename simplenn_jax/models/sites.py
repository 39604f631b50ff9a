"""A model's sites: the places where weights enter linearly, and nowhere else."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from simplenn_jax.base.trees import PyTree, Shape, by_path, paths_among, shapes_of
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
def _anatomy(model: Predictor, tree: Any, leaves: Any) -> Anatomy:
    params, instance = tree.unflatten(leaves)
    given, prepared = by_path(params), jax.eval_shape(model.prepare, params)
    held = model.held(prepared, instance)
    visits: list[tuple[str, Linear, Shape, Shape]] = []

    def without_sites(prepared: PyTree, x: Array) -> list[PyTree]:
        """The weights of each visit."""
        seen = []

        def visit(name: str, operation: Linear, weights: PyTree, x: Array) -> Array:
            y = jax.eval_shape(functools.partial(just_apply, name, operation), weights, x)
            visits.append((name, operation, x.shape[1:], y.shape[1:]))
            seen.append(weights)
            return jnp.zeros_like(y)

        model.scores(prepared, x, None, visit)
        return seen

    traced, seen = jax.make_jaxpr(without_sites, return_shape=True)(prepared, instance)
    # A weight that is still read once the sites are cut out also enters in some other way.
    read = [variable for equation in traced.jaxpr.eqns for variable in equation.invars]
    elsewhere = set(paths_among(read, traced, prepared))
    found = []
    sources = jax.tree.structure(seen).unflatten(paths_among(traced.jaxpr.outvars, traced, prepared))
    for number, (paths, (name, operation, *shapes)) in enumerate(zip(sources, visits, strict=True)):
        if "" in jax.tree.leaves(paths):  # A weight that is computed makes no site.
            elsewhere.update(jax.tree.leaves(paths))
            continue
        roles = operation.roles(jax.tree.map(given.__getitem__, paths))
        named = dict(zip(jax.tree.leaves(paths), roles, strict=True))
        found.append(Site(name, number, operation, paths, shapes[0], shapes[1], named))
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
    """`instance` has the shapes and dtypes of one input. It and `params` may be abstract."""
    leaves, tree = jax.tree.flatten((shapes_of(params), model.batch_like(params, instance, 1)))
    return _anatomy(model, tree, tuple(leaves))
