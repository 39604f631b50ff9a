"""Bending a Gauss-Newton step, so that the outputs follow the straight line that it predicts for them.

Let v be the damped step, and c(s) the damped step against the bend of the outputs over a step s. Then
v + c(v) is v with its geodesic acceleration (Transtrum and Sethna, 2012), from a finite difference over the
whole step. We go on towards the fixed point s = v + c(s), by Anderson's mixing. Each trial costs one pass
over the data, and no factorisation.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from simplenn_jax.kernels.symmetric import cholesky, solved

# From a step s to f after it, and c(s).
Bend = Callable[[Array], tuple[Array, Array]]
# docs/least-squares.md gives the reason for each of these.
_MOST_BEND, _MOST_TRIALS, _GAIN, _MEMORY = 0.75, 24, 0.01, 4


class Trial(NamedTuple):
    step: Array
    f: Array


class _Iterate(NamedTuple):
    step: Array  # The next to try.
    best: Trial
    images: Array  # v + c(s) for the last few steps s, the latest first.
    gaps: Array  # Likewise v + c(s) - s, in units in which the metric is 1.
    trials: Array
    goes_on: Array


def _mixed(images: Array, gaps: Array, known: Array) -> Array:
    """The affine combination of the `known` latest images whose gap is least."""
    is_known = (jnp.arange(1, len(gaps), dtype=jnp.int32) < known).astype(gaps.dtype)[:, None]
    changes = is_known * (gaps[:1] - gaps[1:])
    gram = changes @ changes.T
    shifts = jnp.finfo(gram.dtype).eps ** 0.5 * jnp.diagonal(gram)
    shares = solved(cholesky(gram, jnp.where(shifts > 0, shifts, 1)), changes @ gaps[0])
    return images[0] - shares @ (images[:1] - images[1:])


def accelerated(
    velocity: Array, bend: Bend, metric: Array, f: Array, predicted: Array
) -> tuple[Trial, Array]:
    """The best trial, and their number. Its f is infinite if the bend is too sharp for so long a step."""
    units = jnp.sqrt(metric)

    def tried(now: _Iterate) -> _Iterate:
        found, correction = bend(now.step)
        image, trials = velocity + correction, now.trials + 1
        images = jnp.concatenate([image[None], now.images[:-1]])
        gaps = jnp.concatenate([(units * (image - now.step))[None], now.gaps[:-1]])
        is_mild = jnp.linalg.norm(units * correction) <= _MOST_BEND * jnp.linalg.norm(units * velocity)
        is_better = (found < now.best.f) & (is_mild | (trials > 1))
        # Further trials must have something left to gain, and the last one must have gained.
        may_gain = (found > f - (1 - _GAIN) * predicted) & (found < now.best.f - _GAIN * predicted)
        return _Iterate(
            step=_mixed(images, gaps, trials),
            best=optax.tree.where(is_better, Trial(now.step, found), now.best),
            images=images,
            gaps=gaps,
            trials=trials,
            goes_on=is_mild & may_gain & (trials < _MOST_TRIALS),
        )

    blank = jnp.zeros((_MEMORY + 1, len(velocity)), velocity.dtype)
    nothing = Trial(velocity, jnp.full_like(f, jnp.inf))
    last = lax.while_loop(
        lambda now: now.goes_on,
        tried,
        _Iterate(velocity, nothing, blank, blank, jnp.int32(0), jnp.isfinite(predicted)),
    )
    return last.best, last.trials
