"""Levenberg-Marquardt's search for a damping whose step lowers f, and its verdict where there is none."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from simplenn_jax.solvers.damped_systems import System
from simplenn_jax.solvers.geodesic import Trial, accelerated

# docs/least-squares.md gives the reason for each of these.
_FIRST_DAMPING, _DROP, _BOOST, _PLUNGE = 0.1, 1 / 3, 2.0, 0.01
_MOST_ATTEMPTS = 64
_ROUNDING = 4.0  # The error of f, in units of its last place.
_CLEARLY = 100  # A decrease of so many times the noise would surely be seen.


class Found(NamedTuple):
    step: Array  # Zero if there is none.
    f: Array  # After it.
    ratio: Array  # Of the decrease to the predicted one.
    damping: Array
    next_damping: Array
    factorisations: Array
    trials: Array
    has_stalled: Array  # Whether f could not be lowered by more than its noise.
    is_minimum: Array  # Whether nothing spoke for such a decrease, either.


class _Search(NamedTuple):
    damping: Array  # The next to try; or the last, once it has ended.
    best: Trial
    trials: Array
    predicted: Array  # The decrease.
    attempts: Array
    has_risen: Array  # Whether the damping has been too light.
    has_failed: Array  # Whether a step that should have lowered f clearly did not.
    has_ended: Array


def _noise(f: Array, weights: Array, diagonal: Array) -> Array:
    """About how much f changes by its own rounding, and by that of the weights."""
    eps = jnp.finfo(f.dtype).eps
    # Rounding the weights adds this to the squared residuals, and its root times theirs.
    jitter = jnp.sum(diagonal * (eps * weights / 4) ** 2)
    return _ROUNDING * (eps * jnp.abs(f) + jitter) + jnp.sqrt(jnp.abs(f)) * jnp.sqrt(jitter)


def _searched(
    system: System, f: Array, gradient: Array, damping: Array, least: Array, noise: Array
) -> _Search:
    """The damping rises until a step lowers f. While the decrease would be lost in `noise`, it falls."""

    def attempt(now: _Search) -> _Search:
        velocity, bend = system.solve(now.damping)
        predicted = (now.damping * velocity @ (system.metric * velocity) - gradient @ velocity) / 2
        trial, trials = accelerated(velocity, bend, system.metric, f, predicted)
        is_lost = jnp.abs(predicted) <= noise
        can_fall = is_lost & ~now.has_risen & (now.damping > least)
        has_ended = jnp.where(is_lost, ~can_fall, trial.f < f) | (now.attempts + 1 >= _MOST_ATTEMPTS)
        lower = jnp.maximum(_PLUNGE * now.damping, least)
        higher = _BOOST ** (1 + now.attempts // 2).astype(f.dtype) * now.damping
        return _Search(
            damping=jnp.where(has_ended, now.damping, jnp.where(can_fall, lower, higher)),
            best=trial,
            trials=now.trials + trials,
            predicted=predicted,
            attempts=now.attempts + 1,
            has_risen=now.has_risen | ~is_lost,
            has_failed=now.has_failed | (predicted > _CLEARLY * noise),
            has_ended=has_ended,
        )

    none, no = jnp.int32(0), jnp.bool_(False)
    first = _Search(jnp.maximum(damping, least), Trial(gradient, f), none, f, none, no, no, no)
    return lax.while_loop(lambda now: ~now.has_ended, attempt, first)


def damped_step(
    system: System, weights: Array, f: Array, gradient: Array, decay: Array, damping: Array
) -> Found:
    """`damping` is the first to try, or 0 before the first step."""
    largest = jnp.max(system.diagonal / system.metric) + decay
    largest = jnp.where(largest > 0, largest, 1)
    damping = jnp.where(damping > 0, damping, _FIRST_DAMPING * largest)
    least = jnp.finfo(f.dtype).eps / 4 * jnp.minimum(largest, 1)
    noise = _noise(f, weights, system.diagonal)
    search = _searched(system, f, gradient, damping, least, noise)

    # At the minimum, the last step still mends the weights where f can no longer tell.
    is_taken = search.best.f <= f + noise
    new_f = jnp.where(is_taken, search.best.f, f)
    has_stalled = ~(is_taken & (jnp.abs(search.predicted) > noise))
    is_flat = jnp.all(gradient**2 <= 2 * _CLEARLY * noise * (system.diagonal + decay))
    lighter = jnp.where(search.attempts > 1, search.damping, _DROP * search.damping)
    return Found(
        step=jnp.where(is_taken, search.best.step, 0),
        f=new_f,
        ratio=jnp.nan_to_num((f - new_f) / search.predicted, posinf=0, neginf=0),
        damping=search.damping,
        next_damping=jnp.where(has_stalled, damping, lighter),
        factorisations=search.attempts,
        trials=search.trials,
        has_stalled=has_stalled,
        is_minimum=is_flat & ~search.has_failed,
    )
