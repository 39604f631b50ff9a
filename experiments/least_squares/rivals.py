"""The solvers that we race against. Each gives its first state, a compiled step, and the state's weights."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

Stepping = tuple[Any, Callable[..., Any], Callable[[Any], Any]]
# So many steps of a first-order method make one call, so that Python's share does not count.
_STEPS_IN_A_CALL = 20


def residuals(terms: dict[str, Any], params: Any) -> Any:
    """Scaled, so that the sum of their squares is f."""
    parts = [jax.vmap(residual, (None, 0))(params, data) for residual, data in terms.values()]
    return jnp.concatenate([part.ravel() / len(part) ** 0.5 for part in parts])


def objective(terms: dict[str, Any]) -> Callable[[Any], Any]:
    return lambda params: jnp.sum(residuals(terms, params) ** 2)


def adam(terms: dict[str, Any], params: Any, rate: float) -> Stepping:
    """On all the data. Its rate falls along a cosine with the share of the time that is used."""
    moments = optax.scale_by_adam(b2=0.99)

    @jax.jit
    def step(state: Any, used: float) -> Any:
        def one(_: Any, state: Any) -> Any:
            updates, memory = moments.update(jax.grad(objective(terms))(state[0]), state[1])
            return optax.tree.add_scale(state[0], -rate * jnp.cos(jnp.pi / 2 * used) ** 2, updates), memory

        return jax.lax.fori_loop(0, _STEPS_IN_A_CALL, one, state)

    return (params, moments.init(params)), step, lambda state: state[0]


def lbfgs(terms: dict[str, Any], params: Any) -> Stepping:
    solver, f = optax.lbfgs(memory_size=50), objective(terms)

    def one(_: Any, state: Any) -> Any:
        params, memory = state
        value, gradient = optax.value_and_grad_from_state(f)(params, state=memory)
        updates, memory = solver.update(gradient, memory, params, value=value, grad=gradient, value_fn=f)
        return optax.apply_updates(params, updates), memory

    step = jax.jit(lambda state, _: jax.lax.fori_loop(0, _STEPS_IN_A_CALL, one, state))
    return (params, solver.init(params)), step, lambda state: state[0]


def optimistix(terms: dict[str, Any], params: Any) -> Stepping:
    """Its Levenberg-Marquardt. The Jacobian takes nearly all the time, whichever linear solver is used."""
    import equinox
    import lineax
    import optimistix
    from jax.flatten_util import ravel_pytree

    solver = optimistix.LevenbergMarquardt(1e-16, 1e-16, linear_solver=lineax.Normal(lineax.Cholesky()))
    w, unravel = ravel_pytree(params)
    function = equinox.filter_closure_convert(lambda w, _: (residuals(terms, unravel(w)), None), w, None)
    shapes = jax.eval_shape(function, w, None)
    first = w, solver.init(function, w, None, {}, *shapes, frozenset())
    compiled = equinox.filter_jit(
        lambda state: solver.step(function, state[0], None, {}, state[1], frozenset())[:2]
    )
    return first, lambda state, _: compiled(state), lambda state: unravel(state[0])


def timed(stepping: Stepping, seconds: float) -> Iterator[tuple[float, Any]]:
    """The time and the weights after each call. Compiling and the caller's work do not count."""
    state, step, weights = stepping
    jax.block_until_ready(step(step(state, 0.0), 0.0))
    used = 0.0
    while used < seconds:
        began = time.perf_counter()
        state = jax.block_until_ready(step(state, used / seconds))
        used += time.perf_counter() - began
        yield used, weights(state)
