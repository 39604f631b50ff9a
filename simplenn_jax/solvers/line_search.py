"""Backtracking line search."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.base.trees import PyTree

MAX_HALVINGS = 20


class Search(NamedTuple):
    """The step size (0 if none was found), f there, and what the next iteration starts from."""

    alpha: Array
    f: Array
    trials: Array
    next_f: Array
    next_gradient: PyTree


class _Trial(NamedTuple):
    search: Search
    settled: Array
    done: Array


def line_search(
    value: Callable[[Array], Array],
    next_value_and_grad: Callable[[Array], tuple[Array, PyTree]],
    f: Array,
    gradient: PyTree,
    slope: Array,
    eta: float | Array,
    hopeful: Array,
) -> Search:
    """From alpha = 1, halve until value(alpha) - f <= eta alpha slope; then take the gradient there.

    If `hopeful`, the first trial takes the gradient too, which saves a pass over the data when it
    succeeds. That needs both functions to give the same f. Each is traced once.
    """

    def attempt(now: _Trial) -> _Trial:
        alpha, trials = now.search.alpha, now.search.trials
        full = now.settled | (hopeful & (trials == 0))
        found, slopes = lax.cond(full, next_value_and_grad, lambda a: (value(a), gradient), alpha)
        enough = jnp.isfinite(found) & (found - f <= eta * alpha * slope) & (found < f)
        hopeless = ~enough & (trials == MAX_HALVINGS)
        tried = Search(
            alpha=jnp.where(enough, alpha, jnp.where(hopeless, 0, alpha / 2)),
            f=jnp.where(enough, found, f),
            trials=trials + 1,
            next_f=found,
            next_gradient=slopes,
        )
        finished = now.search._replace(next_f=found, next_gradient=slopes)
        search = jax.tree.map(lambda a, b: jnp.where(now.settled, a, b), finished, tried)
        return _Trial(search, enough | hopeless, now.settled | (full & enough))

    descends = slope < 0
    first = _Trial(
        Search(descends.astype(f.dtype), f, jnp.int32(0), f, gradient), ~descends, jnp.bool_(False)
    )
    with jax.named_scope("line_search"):
        return lax.while_loop(lambda now: ~now.done, attempt, first).search
