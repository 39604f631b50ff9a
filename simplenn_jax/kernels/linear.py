"""A linear map with a hand-written transpose that, unlike `custom_vjp`, every transformation can enter."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive, subjaxprs
from jax.interpreters import ad, batching, mlir

Map = Callable[[Array], Array]

_linear = Primitive("linear_map")


def linear_map(forward: Map, backward: Map, x: Array) -> Array:
    """`forward(x)`, whose transpose is `backward`. Reuse the two functions, so that they trace once."""
    return _linear.bind(x, forward=forward, backward=backward)


def _same(x: Array) -> Array:
    return x


def transposed_once(x: Array) -> Array:
    """`x`. Going backward, XLA computes its cotangent once, and not inside each consumer."""
    return linear_map(_same, lax.optimization_barrier, x)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation of a jaxpr, with those inside its calls and linear maps."""
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive is _linear:
            yield from equations(jax.make_jaxpr(equation.params["forward"])(equation.invars[0].aval).jaxpr)
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


def _batch(arguments: Any, axes: Any, *, forward: Map, backward: Map) -> tuple[Array, int]:
    return linear_map(_mapped(forward), _mapped(backward), jax.numpy.moveaxis(arguments[0], axes[0], 0)), 0


_mapped = functools.lru_cache(maxsize=256)(jax.vmap)
_linear.def_impl(lambda x, *, forward, backward: forward(x))
_linear.def_abstract_eval(lambda x, *, forward, backward: jax.make_jaxpr(forward)(x).out_avals[0])
mlir.register_lowering(_linear, mlir.lower_fun(_linear.impl, multiple_results=False))
ad.deflinear2(_linear, lambda cotangent, _, *, forward, backward: [linear_map(backward, forward, cotangent)])
batching.primitive_batchers[_linear] = _batch
