"""A user's function as a model with sites, for weights and inputs of given shapes."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.base.instances import Packing, length
from simplenn_jax.base.trees import PyTree, Shape, by_path, count, dtype_of, replaced
from simplenn_jax.models.discovery.graph import Node, Value, evaluate
from simplenn_jax.models.discovery.matching import with_uses, with_visit
from simplenn_jax.models.discovery.operations import Convolution, Operation
from simplenn_jax.models.discovery.substitutes import substituted
from simplenn_jax.models.discovery.tracing import Graph
from simplenn_jax.models.discovery.use import Use
from simplenn_jax.models.protocol import Predictor, Visit, fitting_chunk, just_apply

# A running mean that starts from this value shows its momentum to full precision.
_LARGE = 2.0**40


class Found(NamedTuple):
    """A use of the model's own weights, as it must be in both training and prediction."""

    operation: Operation
    paths: tuple[str | None, ...]
    input_shape: Shape


def _found(graph: Graph) -> dict[Value, Found]:
    """By the value that each gives."""
    path_of: dict[Value | None, str] = {value: path for path, value in graph.leaves.items()}
    uses: list[Use] = [node.params["use"] for node in graph.for_outputs if node.kind == "use"]
    return {
        use.y: Found(use.operation, tuple(map(path_of.get, use.weights)), use.input_shape)
        for use in uses
        if set(use.weights) <= {None, *path_of}
    }


def _read(graph: Graph, nodes: Sequence[Node]) -> set[str]:
    values = {graph.z, *(value for node in nodes for value in node.inputs)}
    return {path for path, value in graph.leaves.items() if value in values}


def _sites(graphs: Sequence[Graph]) -> list[Found]:
    """The uses that are alike in all graphs, and whose weights enter nowhere else."""
    found = [_found(graph) for graph in graphs]
    lists = [list(uses.values()) for uses in found]
    left_out: set[str | None] = {
        path
        for graph, uses in zip(graphs, found, strict=True)
        for path in _read(graph, [node for node in graph.for_outputs if node.outputs[0] not in uses])
    }
    doubtful = [use for uses in lists for use in uses if len({other.count(use) for other in lists}) > 1]
    while doubtful := doubtful + [use for uses in lists for use in uses if left_out.intersection(use.paths)]:
        left_out.update(path for use in doubtful for path in use.paths if path is not None)
        lists, doubtful = [[use for use in uses if use not in doubtful] for uses in lists], []
    return lists[0] if all(uses == lists[0] for uses in lists) else []


@dataclasses.dataclass(frozen=True)
class Findings:
    """What the traces of a function have shown.

    Attributes:
        source: The model that was traced.
        graph: Traces it anew, for prediction (False) or training (True).
        state: The key paths of the leaves that are no weights.
        group: The instances in one unit of training.
        differs: Whether training computes anything other than prediction does.
        output_shape: Of one instance.
    """

    source: Predictor
    graph: Callable[[bool], Graph]
    state: frozenset[str]
    group: int
    differs: bool
    output_shape: Shape


class Discovered(Predictor):
    def __init__(self, findings: Findings) -> None:
        self._findings, self._programs = findings, {}
        graphs = [findings.graph(training) for training in {False, findings.differs}]
        # Pooling may follow a convolution directly in prediction, and only after a dropout in training.
        choices = {
            pools: _sites([self._matched(graph, pools) for graph in graphs]) for pools in (True, False)
        }
        self._pools = len(choices[True]) >= len(choices[False])
        self.sites = choices[self._pools]
        self._hoisted = {
            path: dataclasses.replace(operation, hoisted=True)
            for operation, (path, _), _ in self.sites
            if isinstance(operation, Convolution)
            and path is not None
            and all(other.operation == operation for other in self.sites if path in other.paths)
        }
        read = _read(graphs[-1], graphs[-1].for_outputs)
        self.measured = [path for path in graphs[-1].updates if path not in read]
        self.unmeasured = [
            path for path in graphs[-1].updates if path not in self.measured or findings.group == 1
        ]
        products = [node for node in graphs[0].nodes if node.kind in ("dot_general", "conv_general_dilated")]
        # Each product's output is followed by about one and a half arrays of its size.
        self._activations = count(graphs[0].x) + 5 * sum(node.outputs[0].size for node in products) // 2
        self._weights = count(list(graphs[0].leaves.values()))

    def _matched(self, graph: Graph, pools: bool) -> Graph:
        weights = {value for path, value in graph.leaves.items() if path not in self._findings.state}
        return with_uses(graph, weights, pools)

    def _program(self, training: bool) -> Graph:
        place = training, jax.config.values["jax_default_matmul_precision"]  # A trace holds the precision.
        if place not in self._programs:
            graph = self._matched(self._findings.graph(training), self._pools)
            self._programs[place] = graph._replace(nodes=list(map(substituted, graph.nodes)))
        return self._programs[place]

    def _run(
        self,
        leaves: dict[str, Array],
        x: PyTree,
        keys: Array | None,
        visit: Visit,
        state: Sequence[str] | None,
    ) -> list[Array]:
        """The outputs; or the new values of `state`, for each unit."""
        graph = self._program(keys is not None and self._findings.differs)
        found, counts, unit = _found(graph), collections.Counter(), graph.unit

        def runnable(node: Node) -> Node:
            if node.kind != "use":
                return node
            operation, site = node.params["use"].operation, found.get(node.outputs[0])
            counts[operation.kind] += 1
            name = f"layer:{operation.kind}{counts[operation.kind]}" if site in self.sites else "layer:model"
            if site is not None and site in self.sites:
                node = with_visit(node, visit, name, self._hoisted.get(site.paths[0] or "") or operation)
            else:
                node = with_visit(node, just_apply, name, operation)
            return node._replace(run=jax.named_scope(name)(node.run))

        given = {
            value: lax.stop_gradient(leaves[path]) if path in self._findings.state else leaves[path]
            for path, value in graph.leaves.items()
        }
        for value, array in zip(graph.x, jax.tree.leaves(x), strict=True):
            given[value] = array.reshape(-1, *value.shape)
        given[graph.key] = (
            keys[::unit] if keys is not None else jnp.broadcast_to(jax.random.key(0), length(x))
        )
        wanted = [graph.z] if state is None else [graph.updates[path] for path in state]
        nodes = graph.for_outputs if state is None else graph.nodes
        with jax.named_scope("feedforward"):
            results = evaluate(list(map(runnable, nodes)), given, wanted)
        return [
            jnp.broadcast_to(r, (length(x) // unit, *v.shape)) for r, v in zip(results, wanted, strict=True)
        ]

    def __call__(self, params: PyTree, x: PyTree) -> Array:
        return self.scores(self.prepare(params), x)

    def scores(
        self, prepared: PyTree, x: PyTree, keys: Array | None = None, visit: Visit = just_apply
    ) -> Array:
        (z,) = self._run(by_path(prepared), x, keys, visit, None)
        return z.reshape(length(x), *self._findings.output_shape).astype(dtype_of(prepared))

    def statistics(self, prepared: PyTree, x: PyTree, keys: Array | None) -> dict[str, Array]:
        """A library gives m old + (1 - m) value. Two different olds tell m, and so the value."""
        leaves = by_path(prepared)

        def updated(old: float) -> list[Array]:
            olds = {path: jnp.full_like(leaves[path], old) for path in self.measured}
            return self._run(leaves | olds, x, keys, just_apply, self.measured)

        found = {}
        for path, low, high in zip(self.measured, updated(0), updated(_LARGE), strict=True):
            share = 1 - (high - low) / _LARGE
            value = jnp.where(share > 1e-6, low / share, leaves[path][None]).astype(leaves[path].dtype)
            found[path] = jnp.repeat(value, self.group, 0)
        return found

    def prepare(self, params: PyTree) -> PyTree:
        leaves = by_path(params)
        with jax.named_scope("prepare_weights"):
            return replaced(
                params, {p: op.prepare((leaves[p], None), ())[0] for p, op in self._hoisted.items()}
            )

    def output_shape(self, params: PyTree, x: Any) -> Shape:
        return self._findings.source.output_shape(params, x)

    def for_inputs(self, params: PyTree, x: Any, group: int) -> Predictor:
        return self._findings.source.for_inputs(params, x, group)

    def held(self, prepared: PyTree, x: Any) -> Collection[str]:
        return sorted(self._findings.state)

    def chunk_size(self, cpu: bool) -> int:
        return fitting_chunk(self._activations, self._weights, cpu)

    @property
    def packing(self) -> Packing | None:
        return self._findings.source.packing

    @property
    def is_random(self) -> bool:
        return self._findings.differs

    @property
    def group(self) -> int:
        return self._findings.group

    @property
    def has_forward_mode(self) -> bool:
        return self._findings.source.has_forward_mode

    @property
    def calls_lapack(self) -> bool:
        return self._findings.source.calls_lapack

    def summary(self, paths: Sequence[str]) -> list[str]:
        """What each weight got, a line for each."""
        got = dict.fromkeys(paths, "not recognised, diagonal") | dict.fromkeys(
            self._findings.state, "state, not trained"
        )
        for operation, (weight, bias), _ in self.sites:
            curvature = "diagonal" if operation.kind == "scale" else "Kronecker factors"
            got |= {weight: f"{operation.kind}, {curvature}", bias: f"bias, {curvature}"}
        return [f"  {path or 'params'}: {got[path]}" for path in paths]
