"""A user's `apply(params, x)` as a model."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from simplenn_jax.base.backend import fixed_numerics
from simplenn_jax.base.errors import InputError, notice, warn
from simplenn_jax.base.instances import Packing, instance_of, is_array, packed, rows_at, shapes_text
from simplenn_jax.base.trees import PyTree, Shape, by_path, replaced, shapes_of
from simplenn_jax.models.constants import constants_of
from simplenn_jax.models.discovery import tracing
from simplenn_jax.models.discovery.discovered import Discovered, Findings
from simplenn_jax.models.discovery.tracing import Forward, Graph
from simplenn_jax.models.protocol import Predictor, Visit, just_apply

# A function that calls back to the host, or that already runs on our kernels, gains nothing from discovery.
_LEFT_WHOLE = {"pure_callback", "io_callback", "linear_map", "shard_map"}
_LAPACK = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "schur", "svd", "triangular_solve"}


@dataclasses.dataclass(frozen=True)
class Function(Predictor):
    """By itself it has no sites. `for_inputs` finds them."""

    apply: Callable[[PyTree, Array], Any]
    _forward_mode: bool = dataclasses.field(default=True, kw_only=True)
    _constants: frozenset[str] = dataclasses.field(default=frozenset(), kw_only=True)
    _calls_lapack: bool = dataclasses.field(default=False, kw_only=True)
    _packing: Packing | None = dataclasses.field(default=None, kw_only=True)

    hint = "a Flax or Equinox module, or a model with dropout or batch statistics, needs snn.wrap"

    def __call__(self, params: PyTree, x: Array) -> Array:
        """The outputs in prediction."""
        return self.apply(params, x)

    def forward(self, training: bool) -> Forward:
        return lambda params, x, key: (packed(self.apply(params, x)), None)

    def is_state(self, path: str) -> bool:
        return path.startswith("batch_stats.")

    def held(self, prepared: PyTree, x: Any) -> Collection[str]:
        return [path for path in by_path(prepared) if self.is_state(path) or path in self._constants]

    def scores(
        self, prepared: PyTree, x: Array, keys: Array | None = None, visit: Visit = just_apply
    ) -> Array:
        state = {
            path: lax.stop_gradient(leaf) for path, leaf in by_path(prepared).items() if self.is_state(path)
        }
        with jax.named_scope("feedforward"):
            return packed(self.apply(replaced(prepared, state), x))

    @property
    def has_forward_mode(self) -> bool:
        return self._forward_mode

    @property
    def calls_lapack(self) -> bool:
        return self._calls_lapack

    @property
    def packing(self) -> Packing | None:
        return self._packing

    @contextlib.contextmanager
    def tried_on(self, batch: PyTree) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The user's code, or its library, may raise anything.
            raise InputError(
                f"the model fails on a batch of shape {shapes_text(batch)}: {error}\n({self.hint})"
            ) from error

    def outputs_like(self, params: PyTree, x: PyTree) -> PyTree:
        """The shapes and dtypes of the outputs for a batch like `x`, whose first axis is checked."""
        z = None
        for n in (2, 3):  # Two sizes, so that a fixed axis cannot pass for the batch.
            with self.tried_on(batch := self.batch_like(params, instance_of(x), n)):
                z = jax.eval_shape(self.apply, params, batch)
            if {leaf.shape[:1] for leaf in jax.tree.leaves(z)} != {(n,)}:
                hint = f"; {self.hint}" if isinstance(z, tuple) else ""
                raise InputError(
                    f"for a batch of shape {shapes_text(batch)} the model must give ({n}, ...), "
                    f"not {shapes_text(z)}{hint}"
                )
        return z

    def output_shape(self, params: PyTree, x: Any) -> Shape:
        return jax.eval_shape(packed, self.outputs_like(params, x)).shape[1:]

    def for_inputs(self, params: PyTree, x: Any, group: int) -> Predictor:
        leaves, tree = jax.tree.flatten((shapes_of(params), self.batch_like(params, instance_of(x), 1)))
        with fixed_numerics():
            model, doubts = _examined(self, tree, tuple(leaves), group, jax.config.values["jax_enable_x64"])
        for doubt in doubts:
            warn(doubt)
        return model

    def on_interaction(self) -> str:
        """The refusal of a model whose instances affect one another in prediction."""
        return (
            "the model's instances affect one another, as in batch normalisation, so f would depend on the "
            "chunk size; give the module to snn.wrap, which takes statistics over fixed groups"
        )

    def doubts(self, model: Discovered, params: PyTree) -> list[str]:
        return []


def _constants(function: Function, graphs: list[Graph], params: PyTree, x: Any) -> frozenset[str]:
    """The leaves that no gradient reaches, in prediction or in training."""
    names = {equation.primitive.name for graph in graphs for equation in tracing.operations(graph)}
    if "stop_gradient" not in names:  # This saves tracing the derivative.
        return frozenset(by_path(params)).difference(*map(tracing.leaves_read, graphs))

    def outputs(params: PyTree, x: Array) -> list[Array]:
        modes = (False,) if graphs[0] is graphs[1] else (False, True)
        return [function.forward(training)(params, x, jax.random.key(0))[0] for training in modes]

    return constants_of(outputs, params, x)


def _outputs_interact(function: Function, params: PyTree, x: PyTree) -> bool:
    """A trace can only suggest that instances affect one another. This tries it, on random numbers."""
    random = np.random.RandomState(0)

    def drawn(leaf: jax.ShapeDtypeStruct) -> Array:
        return jnp.asarray(random.uniform(0.1, 2, leaf.shape), leaf.dtype)

    with jax.ensure_compile_time_eval():
        weights, three = jax.tree.map(drawn, (params, x))
        together = np.asarray(packed(function.apply(weights, three)))
        apart = [
            (packed(function.apply(weights, rows_at(three, rows))), together[rows])
            for rows in (slice(2), slice(1, 3))
        ]
    return not all(np.allclose(*pair, rtol=1e-3, atol=1e-5, equal_nan=True) for pair in apart)


@functools.lru_cache(maxsize=32)
def _examined(
    function: Function, tree: Any, leaves: Any, group: int, _x64: bool
) -> tuple[Predictor, list[str]]:
    """The model with its sites, or as it is where it cannot be taken apart; and any warnings."""
    params, batch = tree.unflatten(leaves)
    instance, outputs = instance_of(batch), function.outputs_like(params, batch)
    shapes = tuple(leaf.shape[1:] for leaf in jax.tree.leaves(outputs))
    packing = None if is_array(outputs) else Packing(jax.tree.structure(outputs), shapes)

    def graph(training: bool, n: int, rules: Collection[str] = ()) -> Graph:
        with function.tried_on(x := function.batch_like(params, instance, n)):
            return tracing.trace(function.forward(training), params, x, rules)

    bare, two = type(function) is Function, graph(False, 2)
    in_training = two if bare else graph(True, 2)
    if tracing.lacks_forward_mode(
        function.forward(True), in_training, params, function.batch_like(params, instance, 2)
    ):
        function = dataclasses.replace(function, _forward_mode=False)
    calls_lapack = any(equation.primitive.name in _LAPACK for equation in tracing.operations(in_training))
    constants = _constants(function, [two, in_training], params, function.batch_like(params, instance, 2))
    function = dataclasses.replace(
        function, _constants=constants, _calls_lapack=calls_lapack, _packing=packing
    )
    if tracing.instances_interact(two, graph(False, 3)):
        if not bare or _outputs_interact(function, params, function.batch_like(params, instance, 3)):
            raise InputError(function.on_interaction())
        return function, []
    if bare and any(equation.primitive.name in _LEFT_WHOLE for equation in tracing.operations(two)):
        return function, []

    differs = not tracing.compute_alike(two, in_training) or bool(in_training.updates)
    unit = group if differs and tracing.instances_interact(in_training, graph(True, 3)) else 1
    rules, state = tracing.plain_rules([two, in_training]), frozenset(function.held(params, batch))
    shape = function.output_shape(params, batch)
    findings = Findings(
        function, lambda train: graph(train, unit if train else 1, rules), state, unit, differs, shape
    )
    try:
        model = Discovered(findings)
    except InputError:
        if not bare:
            raise
        notice("the model fails on a batch of one instance, so its layers are not looked for")
        return function, []
    notice("the model's weights, and the curvature that each gets:")
    for line in model.summary(list(by_path(params))):
        notice(line)
    return model, function.doubts(model, params)


def as_predictor(model: Any) -> Predictor:
    if not isinstance(model, Predictor) and not callable(model):
        raise InputError(f"the model must be a Network or a function apply(params, x), not {model!r}")
    return model if isinstance(model, Predictor) else Function(model)
