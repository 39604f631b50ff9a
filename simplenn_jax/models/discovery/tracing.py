"""From a user's function to a graph, and what a trace tells about the function."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun, jaxprs_in_params

from simplenn_jax.base.trees import PyTree, by_path
from simplenn_jax.kernels.linear import equations
from simplenn_jax.models.discovery.graph import Node, Value, body_of, bound, flatten, needed, rule_name

# forward(params, x, key) gives the outputs, and the new values of any state, shaped like a part of `params`.
Forward = Callable[[PyTree, Array, Array], tuple[Array, PyTree]]

# Operations that work along an axis and keep its length, with the parameter that names the axis.
_ALONG = {"rev": "dimensions", "sort": "dimension"} | dict.fromkeys(
    ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis"
)


class Graph(NamedTuple):
    nodes: list[Node]
    leaves: dict[str, Value]  # Of `params`, by key path.
    x: list[Value]  # The leaves of the inputs.
    key: Value
    z: Value
    updates: dict[str, Value]  # The state that it changes, by key path.

    @property
    def unit(self) -> int:
        """The instances that it was traced for."""
        return self.x[0].shape[0]

    @property
    def results(self) -> list[Value]:
        return [self.z, *self.updates.values()]

    @property
    def for_outputs(self) -> list[Node]:
        return needed(self.nodes, [self.z])


def trace(forward: Forward, params: PyTree, x: PyTree, plain_rules: Collection[str] = ()) -> Graph:
    """A `custom_jvp` function stays whole, unless `plain_rules` names it."""
    key = jax.eval_shape(lambda: jax.random.key(0))
    # Within our loop over devices, types would name its mesh, and Equinox's state refuses that change.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr, (_, state) = jax.make_jaxpr(forward, return_shape=True)(params, x, key)
    leaves = {path: Value(leaf.shape, leaf.dtype, False) for path, leaf in by_path(params).items()}
    inputs, nodes = [Value(a.shape, a.dtype, True) for a in jax.tree.leaves((x, key))], []
    z, *new = flatten(jaxpr, [*leaves.values(), *inputs], nodes, lambda call: rule_name(call) in plain_rules)
    updates = {
        path: value
        for path, value in zip(by_path(state), new, strict=True)
        if path in leaves and value is not leaves[path]
    }
    return Graph(needed(nodes, [z, *updates.values()]), leaves, inputs[:-1], inputs[-1], z, updates)


def _within(equation: Any) -> Iterator[JaxprEqn]:
    yield equation
    for inner in jaxprs_in_params(equation.params):
        yield from equations(inner)


def operations(graph: Graph) -> list[JaxprEqn]:
    """All that the outputs depend on, with those inside loops and calls."""
    return [inner for node in graph.for_outputs for inner in _within(node.equation)]


def leaves_read(graph: Graph) -> set[str]:
    """The key paths of the leaves that the outputs depend on."""
    values = {graph.z, *(value for node in graph.for_outputs for value in node.inputs)}
    return {path for path, value in graph.leaves.items() if value in values}


def _follows_its_body(call: JaxprEqn) -> bool:
    """Whether a `custom_jvp` rule gives the derivative of the function's body, at inputs of three sizes."""
    random, kinds = np.random.RandomState(0), [variable.aval for variable in call.invars]
    if not all(jnp.issubdtype(kind.dtype, jnp.floating) for kind in kinds):  # pyright: ignore[reportAttributeAccessIssue]
        return False

    def draw(size: float) -> list[Any]:
        return [np.asarray(size * random.normal(size=k.shape), k.dtype) for k in kinds]  # pyright: ignore[reportAttributeAccessIssue]

    with jax.ensure_compile_time_eval():
        for point in ((draw(size), draw(size)) for size in (0.01, 1, 100)):
            custom, plain = (jax.jvp(f, *point)[1] for f in (bound(call), jaxpr_as_fun(body_of(call))))
            for got, wanted in zip(map(np.asarray, custom), map(np.asarray, plain), strict=True):
                if not np.linalg.norm(got - wanted) <= 1e-4 * np.linalg.norm(wanted):
                    return False
    return True


def plain_rules(graphs: Sequence[Graph]) -> frozenset[str]:
    """The `custom_jvp` functions that hold a product, and whose rule changes no derivative."""
    verdicts: dict[str, bool] = {}
    for call in (equation for graph in graphs for equation in operations(graph)):
        if (name := rule_name(call)) and any(
            inner.primitive.name in ("dot_general", "conv_general_dilated") for inner in _within(call)
        ):
            verdicts[name] = verdicts.get(name, True) and _follows_its_body(call)
    return frozenset(name for name, plain in verdicts.items() if plain)


def _real_literals(equation: JaxprEqn) -> list[str]:
    literals = [v for v in equation.invars if isinstance(v, Literal)]
    return [str(v.val) for v in literals if jnp.issubdtype(v.aval.dtype, jnp.floating)]  # pyright: ignore[reportAttributeAccessIssue]


def _carries(scan: JaxprEqn) -> bool:
    """Whether a step hands anything to the next. Such an output alone gains no axis from the scan."""
    pairs = zip(body_of(scan).out_avals, scan.outvars, strict=True)
    return any(inner.ndim == outer.aval.ndim for inner, outer in pairs)  # pyright: ignore[reportAttributeAccessIssue]


def _mixes(two: JaxprEqn, three: JaxprEqn) -> bool:
    def batch_axes(small: Sequence[Any], large: Sequence[Any]) -> list[dict[int, bool]]:
        """For each array, the axes that grow with the batch, and whether they do so in proportion."""
        pairs = (zip(a.aval.shape, b.aval.shape, strict=True) for a, b in zip(small, large, strict=True))
        return [{i: 3 * m == 2 * n for i, (m, n) in enumerate(pair) if m != n} for pair in pairs]

    inputs, outputs = batch_axes(two.invars, three.invars), batch_axes(two.outvars, three.outvars)
    along = np.ravel(two.params.get(_ALONG.get(two.primitive.name, ""), ()))
    return (
        (any(inputs) and not any(outputs))
        or any(len(axes) > 1 or not all(axes.values()) for axes in outputs)
        or any(axis in inputs[0] for axis in along)
        or (two.params.get("length") != three.params.get("length") and _carries(two))
        or _real_literals(two) != _real_literals(three)
    )


def _outline(equation: JaxprEqn) -> tuple[Any, ...]:
    return equation.primitive, [v.aval.ndim for v in (*equation.invars, *equation.outvars)]  # pyright: ignore[reportAttributeAccessIssue]


def instances_interact(two: Graph, three: Graph) -> bool:
    """From traces for batches of two and three, whether an instance's output depends on the others."""
    small, large = operations(two), operations(three)
    return list(map(_outline, small)) != list(map(_outline, large)) or any(map(_mixes, small, large))


def compute_alike(first: Graph, second: Graph) -> bool:
    one, other = ([(_outline(e), _real_literals(e)) for e in operations(graph)] for graph in (first, second))
    return one == other


def lacks_forward_mode(forward: Forward, graph: Graph, params: PyTree, x: PyTree) -> bool:
    """Whether a `custom_vjp` function stands between the weights and the outputs."""
    if not any("custom_vjp" in equation.primitive.name for equation in operations(graph)):
        return False

    def pushed(params: PyTree, x: Array, key: Array) -> tuple[Array, None]:
        return jax.jvp(lambda p: forward(p, x, key)[0], (params,), (params,))[1], None

    try:
        return any(
            equation.primitive.name == "custom_lin" for equation in operations(trace(pushed, params, x))
        )
    except TypeError:  # Some versions of JAX refuse while they trace, and others only when they compile.
        return True
