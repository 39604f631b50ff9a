"""A function of one *unit* of instances, as a flat list of operations that runs on many units at once.

A unit is one instance, or a group whose members share statistics. Each array that depends on the input
gets a leading axis over the units, so no unit can affect another, however the function is written.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal

from simplenn_jax.base.trees import Shape

# Calls that mean no more than their bodies.
_CALLS = ("jit", "closed_call", "remat2", "checkpoint")


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    shape: Shape  # For one unit.
    dtype: Any
    batched: bool  # Whether it depends on the unit's inputs or key.
    constant: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Node(NamedTuple):
    """`run` maps the inputs' arrays to a sequence of the outputs'."""

    kind: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    run: Callable[..., Sequence[Any]]
    params: Mapping[str, Any] = {}
    equation: JaxprEqn | None = None


def per_unit(function: Callable[..., Sequence[Any]], inputs: Sequence[Value]) -> Callable[..., Sequence[Any]]:
    """`function`, which is written for one unit, as a node's `run`."""
    places = [place for place, value in enumerate(inputs) if value.batched]

    def run(*arrays: Any) -> Sequence[Any]:
        def one(*parts: Any) -> Sequence[Any]:
            mine = dict(zip(places, parts, strict=True))
            return function(*(mine.get(place, array) for place, array in enumerate(arrays)))

        return jax.vmap(one)(*(arrays[place] for place in places))

    return run if places else function


def bound(equation: JaxprEqn) -> Callable[..., Sequence[Any]]:
    def run(*arrays: Any) -> Sequence[Any]:
        result = equation.primitive.bind(*arrays, **equation.primitive.get_bind_params(equation.params))
        return result if equation.primitive.multiple_results else [result]

    return run


def body_of(equation: JaxprEqn) -> Any:
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def rule_name(equation: JaxprEqn | None) -> str | None:
    """The name and place of the function, if the equation is a `custom_jvp` call."""
    if equation is None or equation.primitive.name != "custom_jvp_call":
        return None
    return body_of(equation).jaxpr.debug_info.func_src_info


def _constant(array: Any) -> Value:
    kind = jax.typeof(array)
    return Value(kind.shape, kind.dtype, False, array)


def flatten(
    program: Any, inputs: Sequence[Value], nodes: list[Node], enters: Callable[[JaxprEqn], bool]
) -> list[Value]:
    """Append a jaxpr's operations to `nodes`, and give its outputs. `enters` opens further kinds of call."""
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(_constant, constants), *inputs], strict=True))

    def read(variable: Any) -> Value:
        return _constant(variable.val) if isinstance(variable, Literal) else values[variable]

    for equation in jaxpr.eqns:
        given = tuple(map(read, equation.invars))
        if equation.primitive.name in _CALLS or enters(equation):
            made = flatten(body_of(equation), given, nodes, enters)
        else:
            batched = any(value.batched for value in given)
            made = tuple(Value(out.aval.shape, out.aval.dtype, batched) for out in equation.outvars)
            run = per_unit(bound(equation), given)
            nodes.append(Node(equation.primitive.name, given, made, run, equation.params, equation))
        values.update(zip(equation.outvars, made, strict=True))
    return list(map(read, jaxpr.outvars))


def needed(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """The nodes that `outputs` depend on."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            kept.append(node)
            wanted.update(node.inputs)
    return kept[::-1]


def sole_readers(nodes: Sequence[Node], outputs: Collection[Value]) -> dict[Value, Node]:
    """For each value that is read exactly once and is no output, the node that reads it."""
    readers: dict[Value, list[Node]] = {}
    for node in nodes:
        for value in node.inputs:
            readers.setdefault(value, []).append(node)
    return {value: found[0] for value, found in readers.items() if len(found) == 1 and value not in outputs}


def evaluate(nodes: Sequence[Node], given: Mapping[Value, Any], outputs: Sequence[Value]) -> list[Any]:
    arrays = dict(given)

    def read(value: Value) -> Any:
        return arrays.get(value, value.constant)

    for node in needed(nodes, outputs):
        arrays.update(zip(node.outputs, node.run(*map(read, node.inputs)), strict=True))
    return list(map(read, outputs))
