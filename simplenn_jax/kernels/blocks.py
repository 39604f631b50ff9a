"""Joining a compiled convolution and the normalisation after it into one call.

It is done to a traced function, after its derivatives have been taken, and so serves every model alike. A
joined call stands for the separate ones, which give it their rules. An empty array is one that is not there.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from simplenn_jax.base.trees import Shape
from simplenn_jax.kernels import compiled, direct, normalisation, windows

# A slice has at least so many outputs, and so many for each weight, because every slice reads all weights.
_LEAST_OUTPUTS, _OUTPUTS_PER_WEIGHT = 2**16, 4


class _Geometry(NamedTuple):
    instructions: int
    stride: int
    padding: int
    pool: int
    rectified: bool


class _Normalising(NamedTuple):
    instructions: int
    epsilon: Any
    activation: int
    fixed: bool


def _apart(
    *operands: Array, geometry: _Geometry, normalising: _Normalising, shapes: Sequence[Shape], **_: Any
) -> list[Array]:
    x, kernel, bias, scale, shift, *fixed = operands
    rows, kept, won = shapes[:3]
    sides = windows.Geometry(len(kernel), geometry.stride, geometry.padding, geometry.pool).output(x)
    pooled = len(x), *sides, kernel.shape[3]
    z, winners = direct.largest.bind(x, kernel, bias, **geometry._asdict(), shapes=(pooled, won))
    z, nothing = z.reshape(rows), compiled.absent()
    if normalising.fixed:
        (y,) = normalisation.by_statistics.bind(z, scale, shift, *fixed, **normalising._asdict())
        statistics = nothing, nothing
    else:
        y, *statistics = normalisation.measuring.bind(z, scale, shift, **normalising._asdict())
    return [y, z if kept == rows else nothing, winners, *statistics]


def _results(*operands: Any, **static: Any) -> list[Any]:
    y, z, winners, *statistics = direct.float_results(*operands, **static)
    return [y, z, winners.update(dtype=np.dtype(np.int8)), *statistics]


# (x, kernel, bias, scale, shift, any fixed statistics) -> (y, z, winners, measured means and variances)
block = compiled.handler("block", _apart, _results)


def _slices(convolution: Any, norm: Any) -> int:
    """The most equal slices that are large enough, of whole images or of whole groups."""
    x, kernel, z = (each.aval for each in (*convolution.invars[:2], norm.invars[0]))
    groups, is_fixed = z.shape[0], norm.params["fixed"]
    if z.shape[2] != kernel.shape[3] or (is_fixed and groups > 1):
        return 1
    units = x.shape[0] if is_fixed else math.gcd(x.shape[0], groups)
    most = z.size // max(_LEAST_OUTPUTS, _OUTPUTS_PER_WEIGHT * kernel.size)
    return max((count for count in range(1, most + 1) if units % count == 0), default=1)


def _no_result(dtype: Any = np.float32) -> Var:
    return Var(jax.typeof(np.zeros(0, dtype)))


class _Program:
    """A list of operations, in which None stands for one that is gone, and last for the results' reader."""

    def __init__(self, jaxpr: Any) -> None:
        self.equations: list[Any] = [*jaxpr.eqns, None]
        self._readers: dict[Var, list[int]] = collections.defaultdict(list)
        for place, operands in enumerate([*(each.invars for each in jaxpr.eqns), jaxpr.outvars]):
            for operand in operands:
                if isinstance(operand, Var):
                    self._readers[operand].append(place)

    def _is(self, place: int, *primitives: Any) -> bool:
        return self.equations[place] is not None and self.equations[place].primitive in primitives

    def _is_plain_convolution(self, place: int) -> bool:
        """One that finds its own winners, and has no ReLU."""
        if not self._is(place, direct.largest, direct.outputs):
            return False
        convolution = self.equations[place]
        given_winners = any(each.aval.size for each in convolution.invars[3:])
        return not convolution.params["rectified"] and not given_winners

    def _through_reshapes(self, value: Var) -> tuple[Var, list[int]]:
        """The same numbers after any reshapes that alone read them, and the places of those."""
        places = []
        while len(readers := self._readers[value]) == 1 and self._is(readers[0], lax.reshape_p):
            if self.equations[readers[0]].params["dimensions"] is not None:
                break
            places += readers
            value = self.equations[readers[0]].outvars[0]
        return value, places

    def join(self, place: int) -> None:
        """If a convolution is here and its first reader normalises it, a block takes that reader's place."""
        if not self._is_plain_convolution(place):
            return
        convolution = self.equations[place]
        z, reshapes = self._through_reshapes(convolution.outvars[0])
        after, *later = self._readers[z] or [-1]
        if not self._is(after, normalisation.measuring, normalisation.by_statistics):
            return
        norm = self.equations[after]
        winners = next((each for each in convolution.outvars[1:] if self._readers[each]), _no_result(np.int8))
        if norm.invars[0] is not z or min(self._readers[winners], default=after) < after:
            return
        if (slices := _slices(convolution, norm)) == 1:
            return

        measured = norm.outvars[1:] or [_no_result(), _no_result()]
        results = [norm.outvars[0], z if later else _no_result(), winners, *measured]
        for gone in (place, *reshapes):
            self.equations[gone] = None
        self.equations[after] = convolution.replace(
            primitive=block,
            invars=[*convolution.invars[:3], *norm.invars[1:]],
            outvars=results,
            params={
                "geometry": _Geometry(*(convolution.params[name] for name in _Geometry._fields)),
                "normalising": _Normalising(**norm.params),
                "slices": slices,
                "shapes": tuple(result.aval.shape for result in results),
            },
        )


def joined(jaxpr: Any) -> list[JaxprEqn]:
    """Its operations, with blocks in place of those that gain by it."""
    program = _Program(jaxpr)
    for place in range(len(jaxpr.eqns)):
        program.join(place)
    return [equation for equation in program.equations if equation is not None]
