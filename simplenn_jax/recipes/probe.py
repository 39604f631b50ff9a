"""A small network that learns from images as they are, and is then shown their mirror images."""

import math
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from simplenn_jax.base.compiling import call
from simplenn_jax.base.mapped import gathered
from simplenn_jax.base.trees import PyTree
from simplenn_jax.data.dataset import some_rows
from simplenn_jax.data.preprocessing import default_scale, learn
from simplenn_jax.models.network.swift import swift
from simplenn_jax.objective.chunks import Chunk, over_chunks
from simplenn_jax.objective.examples import Examples, distribute
from simplenn_jax.objective.execution import execution_for, replicate
from simplenn_jax.objective.objective import Objective, model_of, preparation
from simplenn_jax.solvers.first_order import Adam
from simplenn_jax.trained.outputs import scaling_of
from simplenn_jax.trained.start import run_key, seeded_params

_IMAGES, _VALUES = 2048, 2**25
_BATCH, _STEPS, _GROUP = 64, 80, 16
_RATE = 0.01
_FALSE_ALARMS = 0.01


def _mirrored_scores(objective: Objective, solver: Adam, params: PyTree, data: Examples, key: Array) -> Any:
    first = solver.init(objective, params, data, key)
    last = lax.fori_loop(0, _STEPS, lambda _, state: solver.step(objective, state, data, key)[0], first)

    def work(prepared: PyTree, chunk: Chunk) -> tuple[None, PyTree]:
        z = model_of(objective).scores(prepared, chunk.x[:, :, ::-1], chunk.keys)
        return None, (z, chunk.y, jnp.where(chunk.weight > 0, chunk.ids, -1))

    return over_chunks(objective, work, preparation(objective)(solver.result(last)), data, key)[1]


def mirrored_scores(images: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The outputs for the mirror images of a sample, and the class indices of their originals."""
    # Sizes are rounded up, by repeating images and adding outputs, so that other sets find it compiled.
    count = min(_IMAGES, max(_VALUES // images[0].size, _BATCH))
    rows = np.resize(some_rows(len(images), count), count)
    x = gathered(images, rows)
    net = swift("Swift0", x.shape[1:], 16 * (int(targets.max()) // 16 + 1))
    objective = Objective(net, "cross-entropy", math.inf, group=_GROUP)
    execution = execution_for(model_of(objective), devices=tuple(jax.local_devices()))
    with jax.enable_x64(False):
        learnt = learn(x, default_scale(x), by_channel=True)
        data = distribute(execution, x, targets[rows], scaling=scaling_of(learnt, np.float32))
        params = seeded_params(0, net, np.float32, x[:_BATCH] / learnt.scale - learnt.mean)
        solver = Adam(_RATE, batch_size=_BATCH)  # It is traced and compiled sooner than fast-newton.
        found = call(
            _mirrored_scores,
            objective,
            solver,
            replicate(execution.mesh, params),
            data,
            run_key(0),
            once=True,
        )
    z, y, ids = jax.device_get(found)
    counted = (ids >= 0) & (ids < len(images))
    return z[counted], y[counted]


def swapped_pair(z: np.ndarray, targets: np.ndarray) -> tuple[int, int] | None:
    """Two classes whose mirror images look more like each other's class than like their own, if any do.

    It is Mann and Whitney's test on the lead of one class's output over the other's, for every pair.
    """
    members = {int(c): z[targets == c] for c in np.unique(targets)}
    pairs = math.comb(len(members), 2)
    bound = statistics.NormalDist().inv_cdf(_FALSE_ALARMS / max(pairs, 1))
    for a, own in members.items():
        # Only the class that a's mirror images are most often taken for can be its partner.
        votes = np.bincount(own.argmax(1), minlength=z.shape[1]) * (np.arange(z.shape[1]) != a)
        if (b := int(votes.argmax())) == a or b not in members:
            continue
        gaps = (own[:, a] - own[:, b])[:, None] - (members[b][:, a] - members[b][:, b])
        deviation = math.sqrt((sum(gaps.shape) + 1) / (3 * gaps.size))
        if np.sign(gaps).mean() < bound * deviation:
            return a, b
    return None
