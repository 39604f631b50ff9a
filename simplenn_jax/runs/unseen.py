"""A finished run's scores on images that it has not learnt from, which calibration needs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import cast

import jax
import numpy as np
from jax.experimental import multihost_utils

from simplenn_jax.base.errors import notice
from simplenn_jax.base.mapped import collected, in_blocks
from simplenn_jax.base.trees import PyTree
from simplenn_jax.data.dataset import held_out_rows, some_rows
from simplenn_jax.data.preprocessing import Preprocessing
from simplenn_jax.models.network.freezing import weighted_layers
from simplenn_jax.models.network.network import Network
from simplenn_jax.objective.examples import Examples
from simplenn_jax.runs.prepare import Start, twin_share
from simplenn_jax.solvers.status import Status
from simplenn_jax.tasks.heads import held_out_scores
from simplenn_jax.trained.model import scaling_of, scores_in_chunks
from simplenn_jax.training.build import Arrays, build_loop
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.observers import Observer

# docs/curvature.md gives the reason for each of these.
_MOST_SCORED, _IN_SAMPLE, _FEW_EPOCHS = 5000, 2048, 3
_ENOUGH, _MOST_TWINS = 400, 8


def _rows(data: Examples, rows: np.ndarray) -> Arrays:
    """From the devices, because a run keeps no other copy."""
    labels = np.asarray(multihost_utils.process_allgather(data.y, tiled=True))[rows]
    if data.host is not None:
        return collected(
            (len(rows), *data.instance.shape), data.instance.dtype, in_blocks(data.host.array, rows)
        ), labels
    assert data.x is not None
    if not data.x.is_fully_addressable:
        return np.asarray(multihost_utils.process_allgather(data.x, tiled=True))[rows], labels
    x = np.empty((len(rows), *data.instance.shape), data.instance.dtype)
    for shard in data.x.addressable_shards:
        places = rows - (shard.index[0].start or 0)
        mine = (places >= 0) & (places < len(shard.data))
        x[mine] = np.asarray(shard.data)[places[mine]]
    return x, labels


def unseen_scores(
    loop: Loop,
    preprocessing: Preprocessing | None,
    start: Start,
    observers: Sequence[Observer],
) -> Arrays:
    """Scores and class indices."""
    settings, objective, total = loop.settings, loop.objective, loop.data.total
    net = cast(Network, objective.model)

    def scored(params: PyTree, data: Examples, rows: np.ndarray, most: int = _MOST_SCORED) -> Arrays:
        x, y = _rows(data, rows[some_rows(len(rows), most)])
        return scores_in_chunks(net, params, x, preprocessing, mirror=objective.mirror), y

    if loop.val is not None:
        return scored(loop.logbook.best, loop.val, np.arange(loop.val.total))
    if objective.anchor is not None and (head := start.head):  # A twin of a large network would take minutes.
        classes = len(start.params[head.place].bias)
        return held_out_scores(head.features, head.indices, classes, head.loss), head.indices
    passes = loop.solver.position(loop.state, total)
    labels = np.asarray(multihost_utils.process_allgather(loop.data.y, tiled=True))[:total]
    horizon, share = settings.flags().get("horizon"), twin_share(settings, total)
    held = held_out_rows(labels, 1 - share, settings.seed)
    if (
        not held.any()
        or not passes
        or (loop.solver.unit == "epoch" and passes <= _FEW_EPOCHS and total >= _IN_SAMPLE)
    ):
        return scored(loop.logbook.best, loop.data, np.arange(total), _IN_SAMPLE)

    notice(f"to calibrate without --val, a twin is trained on {share:.0%} of the data and scored on the rest")
    flags = {"steps": math.ceil(passes), "time_max": None, "f_sample": 64, "memory": None}
    flags |= {"horizon": math.ceil(horizon * share)} if horizon else {}

    def twins_scores(held: np.ndarray) -> Arrays:
        twin = build_loop(
            settings.with_flags(flags | {"solver": settings.solver}),
            dataclasses.replace(objective, C=objective.C / share),  # The same weight decay.
            loop.logbook.best,
            lambda: start(~held),
            _rows(loop.data, np.flatnonzero(~held)),
            scaling=scaling_of(preprocessing, settings.dtype),
        )
        if twin.run(observers) == Status.INTERRUPTED:
            raise KeyboardInterrupt
        return scored(jax.device_get(twin.current_params()), loop.data, np.flatnonzero(held))

    # A head alone trains in a moment, so a small set can afford twins on further splits.
    repeats = min(math.ceil(_ENOUGH / held.sum()), _MOST_TWINS) if weighted_layers(net.layers) == 1 else 1
    z, y = zip(
        *(twins_scores(held_out_rows(labels, 1 - share, settings.seed + i)) for i in range(repeats)),
        strict=True,
    )
    return np.concatenate(z), np.concatenate(y)
