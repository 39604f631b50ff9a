"""Packing the compiled convolutions' kernels once for a whole loop.

Packed bits are no linear function of the weights, so no derivative could pass through them. They are
therefore put in afterwards: a loop's body is traced with all its derivatives, and each convolution whose
kernel comes from outside the loop is given the packed form as a further operand.
"""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import ad

from simplenn_jax.kernels import compiled, direct

# In the order of `Purpose` in native/kernels.h.
_PURPOSES = (direct.largest, direct.outputs, direct.input_gradient)

# The numbers of `Call` in native/convolution_handlers.h.
Call = tuple[int, ...]


def _call(equation: JaxprEqn) -> Call:
    params, purpose = equation.params, _PURPOSES.index(equation.primitive)
    images: Any = equation.outvars[0] if equation.primitive is direct.input_gradient else equation.invars[0]
    kernel: Any = equation.invars[1]
    size, _, _, outputs = kernel.aval.shape
    geometry = size, params["stride"], params["padding"], params["pool"]
    return params["instructions"], purpose, *images.aval.shape, outputs, *geometry


@functools.lru_cache(maxsize=256)
def _words(call: Call) -> int:
    count = compiled.library().simplenn_packed_words  # pyright: ignore[reportOptionalMemberAccess]
    count.restype = ctypes.c_int64
    return count((ctypes.c_int64 * len(call))(*call))


# Where the JAX forms stand in, nothing reads the packed kernel.
_packed = compiled.handler(
    "packed",
    lambda kernel, call: [jnp.zeros(_words(call), np.uint32)],
    lambda kernel, call: [kernel.update(shape=(_words(call),), dtype=np.dtype(np.uint32), weak_type=False)],
)


def _packed_jvp(primals: Sequence[Array], _: Any, call: Call) -> Any:
    (words,) = _packed.bind(*primals, call=call)
    return [words], [ad.Zero(jax.typeof(words).to_tangent_aval())]


ad.primitive_jvps[_packed] = _packed_jvp
ad.primitive_transposes[_packed] = lambda cotangents, kernel, call: [None]


def _is_worth_keeping(equation: JaxprEqn) -> bool:
    """Winograd's transformed kernel is larger than the plain one, and is made sooner than it is fetched."""
    if equation.primitive not in _PURPOSES:
        return False
    kernel: Any = equation.invars[1]
    return 0 < _words(_call(equation)) < kernel.aval.size


def packed_once(
    equations: Sequence[JaxprEqn], constants: Mapping[Var, Any]
) -> tuple[list[JaxprEqn], dict[Var, Any]]:
    """A body's operations and constants, of which the kernels are packed here and now."""
    outside = dict(constants)
    places: dict[tuple[Var, Call], Var] = {}

    def with_packed(equation: JaxprEqn) -> JaxprEqn:
        if not _is_worth_keeping(equation):
            return equation
        kernel, call = equation.invars[1], _call(equation)
        if not isinstance(kernel, Var) or kernel not in outside:
            return equation
        if (kernel, call) not in places:
            with jax.named_scope("prepare_weights"):
                (words,) = _packed.bind(outside[kernel], call=call)
            places[kernel, call] = Var(jax.typeof(words))
            outside[places[kernel, call]] = words
        return equation.replace(invars=[*equation.invars, places[kernel, call]])

    return list(map(with_packed, equations)), outside
