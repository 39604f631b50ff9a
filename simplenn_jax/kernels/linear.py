"""A linear map with a hand-written transpose that, unlike `custom_vjp`, every transformation can enter."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive, subjaxprs
from jax.interpreters import ad, batching, mlir

from simplenn_jax.base.backend import for_cpu, multiplies_in_bfloat16

Map = Callable[[Array], Array]

_linear = Primitive("linear_map")


def linear_map(forward: Map, backward: Map, x: Array) -> Array:
    """`forward(x)`, whose transpose is `backward`. Reuse the two functions, so that they trace once."""
    return _linear.bind(x, forward=forward, backward=backward)


def _barrier(x: Array) -> Array:
    # XLA compiles a loop that touches under 1 KB as one kernel, and fails on a barrier in there.
    return x if x.size * x.dtype.itemsize < 1024 else lax.optimization_barrier(x)


def times(matrix: np.ndarray) -> Map:
    """x -> matrix @ x in full precision. It keeps the transpose, which XLA's fast products need."""
    pair = [
        functools.partial(jnp.matmul, m, precision="highest")
        for m in (matrix, np.ascontiguousarray(matrix.T))
    ]
    return functools.partial(linear_map, *pair)


def _added(stack: Array) -> Array:
    return functools.reduce(lax.add, jnp.unstack(stack))


@functools.cache
def _repeated(count: int) -> Map:
    return lambda x: jnp.broadcast_to(x, (count, *x.shape))


def summed(stack: Array) -> Array:
    """The sum over the first axis, as additions, whose transpose is a broadcast and no slow concatenation."""
    return linear_map(_added, _repeated(len(stack)), stack)


def _by_ones(rows: Array) -> Array:
    return jnp.matmul(
        jnp.ones((len(rows), 1, rows.shape[1]), rows.dtype),
        _barrier(rows),
        precision="highest",
    )


@functools.cache
def _down(count: int) -> Map:
    return lambda row: jnp.broadcast_to(row, (len(row), count, row.shape[2]))


def column_sums(rows: Array) -> Array:
    """(b, n, c) to (b, 1, c), as a matrix product. On CPU, XLA's own sum walks down one column at a time."""
    return linear_map(_by_ones, _down(rows.shape[1]), rows) if for_cpu() else rows.sum(1, keepdims=True)


def repeated_rows(row: Array, count: int) -> Array:
    """(b, 1, c) to (b, count, c). Its transpose is `column_sums`."""
    return linear_map(_down(count), _by_ones, row) if for_cpu() else _down(count)(row)


def scaled_and_shifted(scale: Array | None, bias: Array | None, x: Array) -> Array:
    """x * scale + bias along the last axis. None stands for zeros, so that it is linear in the two."""
    rows = x.reshape(1, -1, x.shape[-1])
    terms = [repeated_rows(w.reshape(1, 1, -1), rows.shape[1]) for w in (scale, bias) if w is not None]
    return sum(terms[1:], terms[0] if scale is None else rows * terms[0]).reshape(x.shape)


def _same(x: Array) -> Array:
    return x


def transposed_once(x: Array) -> Array:
    """`x`. Going backward on CPU, XLA computes its cotangent once, and not inside each consumer."""
    return linear_map(_same, _barrier, x) if for_cpu() else x


def computed_once(x: Array) -> Array:
    """`x`, which on CPU XLA would otherwise compute again inside each consumer."""
    return _barrier(x) if for_cpu() else x


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation of a jaxpr, with those inside its calls and linear maps."""
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive is _linear:
            yield from equations(jax.make_jaxpr(equation.params["forward"])(equation.invars[0].aval).jaxpr)
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


def _batch(arguments: Any, axes: Any, *, forward: Map, backward: Map) -> tuple[Array, int]:
    return linear_map(_mapped(forward), _mapped(backward), jnp.moveaxis(arguments[0], axes[0], 0)), 0


_mapped = functools.lru_cache(maxsize=256)(jax.vmap)
_linear.def_impl(lambda x, *, forward, backward: forward(x))
_linear.def_abstract_eval(lambda x, *, forward, backward: jax.make_jaxpr(forward)(x).out_avals[0])
mlir.register_lowering(_linear, mlir.lower_fun(_linear.impl, multiple_results=False))
ad.deflinear2(_linear, lambda cotangent, _, *, forward, backward: [linear_map(backward, forward, cotangent)])
batching.primitive_batchers[_linear] = _batch


def bilinear(
    name: str, function: Callable[..., Array], by_left: Callable[..., Array], by_right: Callable[..., Array]
) -> Callable[..., Array]:
    """`function(left, right, **static)`, with the transposes by each operand written by hand.

    A transpose gets the cotangent, the other operand and the static arguments.
    """
    primitive = Primitive(name)

    def batch(operands: Any, axes: Any, **static: Any) -> tuple[Array, int]:
        def one(mapped: list[Array | None]) -> Array:
            pair = [whole if part is None else part for whole, part in zip(operands, mapped, strict=True)]
            return primitive.bind(*pair, **static)

        stacks = [None if i is None else jnp.moveaxis(a, i, 0) for a, i in zip(operands, axes, strict=True)]
        return lax.map(one, stacks), 0

    primitive.def_impl(function)
    primitive.def_abstract_eval(
        lambda *pair, **static: pair[0].update(
            shape=jax.eval_shape(functools.partial(function, **static), *pair).shape
        )
    )
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    ad.defbilinear(
        primitive,
        lambda cotangent, _, right, **static: by_left(cotangent, right, **static),
        lambda cotangent, left, _, **static: by_right(cotangent, left, **static),
    )
    batching.primitive_batchers[primitive] = batch
    return primitive.bind


def matmul(a: Array, b: Array, bfloat16: bool, turned: bool = False) -> Array:
    """a @ b, or a @ b.mT if `turned`. On CPU only the operands' type can ask XLA for bfloat16."""
    letters = "...ik,...jk->...ij" if turned else "...ik,...kj->...ij"
    if not bfloat16:
        return jnp.einsum(letters, a, b)
    rounded = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return jnp.einsum(letters, *rounded, precision="default", preferred_element_type=jnp.float32)


def transposed(rows: Array) -> Array:
    """`rows.mT` in memory, because XLA's fast products take no transposed left operand."""
    # Between barriers the transpose is only a change of layout, and XLA then has a fast copy for it.
    if rows.dtype != jnp.bfloat16:
        return _barrier(_barrier(rows).mT)
    columns = lax.optimization_barrier(lax.optimization_barrier(rows).mT)
    # XLA multiplies in float32 if it sees that layout on an operand, so the copy is asked for here.
    return lax.optimization_barrier(with_layout_constraint(columns, Layout(tuple(range(rows.ndim)))))


_product = Primitive("batched_product")


def batched_product(rows: Array, matrices: Array) -> Array:
    """rows @ matrices, for (b, n, c) and (b, c, k), with a fast derivative by the matrices."""
    return _product.bind(rows, matrices, precision=jax.config.values["jax_default_matmul_precision"])


def _by_matrices(cotangent: Array, rows: Array, _: Any, *, precision: Any) -> Array:
    return jnp.matmul(transposed(rows), cotangent, precision=precision)


def _by_rows(cotangent: Array, _: Any, matrices: Array, *, precision: Any) -> Array:
    return jnp.einsum("bnk,bck->bnc", cotangent, matrices, precision=precision)


_product.def_impl(jnp.matmul)
_product.def_abstract_eval(lambda a, b, precision: a.update(shape=(*a.shape[:2], b.shape[2])))
mlir.register_lowering(_product, mlir.lower_fun(jnp.matmul, multiple_results=False))
ad.defbilinear(_product, _by_rows, _by_matrices)
batching.primitive_batchers[_product] = lambda arguments, axes, precision: (
    jax.vmap(functools.partial(jnp.matmul, precision=precision), tuple(axes))(*arguments),
    0,
)


_rounded_product = bilinear(
    "rounded_product",
    functools.partial(matmul, bfloat16=True),
    lambda cotangent, right: _rounded_product(cotangent, right.mT),
    lambda cotangent, left: _rounded_product(left.mT, cotangent),
)


def product(left: Array, right: Array) -> Array:
    """The product of two matrices, in bfloat16 where `multiplying` asks for that. So are its derivatives."""
    return _rounded_product(left, right) if multiplies_in_bfloat16() else left @ right


def tall_product(rows: Array, matrix: Array) -> Array:
    """`product`, for so many rows that the derivative by the matrix is worth a transposed copy of them."""
    if multiplies_in_bfloat16() or not for_cpu():
        return product(rows, matrix)
    return batched_product(rows[None], matrix[None])[0]
