"""A finished run's scores on images that it has not learnt from, for calibration and for the estimate."""

import dataclasses
import functools
import math
from typing import NamedTuple, cast

import jax
import numpy as np

from simplenn_jax.base.errors import notice
from simplenn_jax.base.mapped import collected, in_blocks
from simplenn_jax.base.trees import PyTree
from simplenn_jax.config.config import Config
from simplenn_jax.data.dataset import some_rows
from simplenn_jax.data.groups import by_groups
from simplenn_jax.data.preprocessing import Preprocessing
from simplenn_jax.models.network.freezing import head_place, weighted_layers
from simplenn_jax.models.network.network import Network
from simplenn_jax.objective.examples import Examples, Scaling
from simplenn_jax.objective.objective import C_of, model_of
from simplenn_jax.runs.stages.roster import Roster
from simplenn_jax.solvers.status import Status
from simplenn_jax.tasks.estimate import VALIDATION
from simplenn_jax.trained.features import NewHead
from simplenn_jax.trained.outputs import outputs_in_blocks, scaling_of
from simplenn_jax.training.build import Arrays, build_loop
from simplenn_jax.training.hosts import on_host
from simplenn_jax.training.interrupts import Interrupts
from simplenn_jax.training.loop import Loop, run_timed
from simplenn_jax.training.peak import Workload
from simplenn_jax.training.plan import planned
from simplenn_jax.training.verdict import Outcome
from simplenn_jax.training.watchers import follow

# docs/curvature.md gives the reason for each of these.
_MOST_SCORED = 5000
_IN_SAMPLE, _FEW_EPOCHS = 2048, 3
_ENOUGH, _MOST_TWINS = 400, 8
_TWIN_SHARE, _BUDGETED_SHARE, _LEAST_BUDGETED = 0.8, 1 / 3, 600


class Unseen(NamedTuple):
    z: np.ndarray
    targets: np.ndarray
    rows: np.ndarray  # In the run's `Roster`.
    method: str | None  # None if the model has learnt from them after all.


def scores_unseen(config: Config) -> bool:
    return config.learning.calibrate or config.learning.estimate


def _twin_share(config: Config, total: int) -> float:
    """A small twin calibrates well enough, but its own figure would be too low."""
    budgeted = config.settings().get("horizon") and not config.learning.estimate
    return min(_TWIN_SHARE, max(_BUDGETED_SHARE, _LEAST_BUDGETED / total)) if budgeted else _TWIN_SHARE


def twin_instances(config: Config, total: int) -> int:
    """For a run without validation data. A pretrained network's twins are only heads, and do not count."""
    has_twin = scores_unseen(config) and not config.transfer.is_anchored
    return round(_twin_share(config, total) * total) if has_twin else 0


def _rows(data: Examples, rows: np.ndarray) -> Arrays:
    """From the devices, because a run keeps no other copy."""
    targets, shape = on_host(data.y)[rows], (len(rows), *data.instance.shape)
    if data.host is not None:
        return collected(shape, data.instance.dtype, in_blocks(data.host.array, rows)), targets
    assert data.x is not None
    if not data.x.is_fully_addressable:
        return on_host(data.x)[rows], targets
    x = np.empty(shape, data.instance.dtype)
    for shard in data.x.addressable_shards:
        places = rows - (shard.index[0].start or 0)
        mine = (places >= 0) & (places < len(shard.data))
        x[mine] = np.asarray(shard.data)[places[mine]]
    return x, targets


def _twin(
    loop: Loop, params: PyTree, rows: np.ndarray, passes: float, share: float, scaling: Scaling | None
) -> Loop:
    """A loop that trains alike, from `params`, on the `share` of the data at `rows`."""
    horizon = loop.config.settings().get("horizon")
    config = loop.config.with_flags(
        steps=math.ceil(passes), time_max=None, step_max=None, f_sample=64, memory=None
    )
    config = config.with_flags(horizon=math.ceil(horizon * share)) if horizon else config
    # The weight decay stays the same.
    objective = dataclasses.replace(
        loop.objective, C=C_of(loop.objective, loop.data.y, loop.data.total) / share
    )
    x, y = _rows(loop.data, rows)
    plan = planned(config, model_of(objective), params, Workload.of(x))
    return build_loop(plan, objective, loop.evaluation.task, (params, loop.key), (x, y), None, scaling)


def unseen_scores(
    outcome: Outcome,
    preprocessing: Preprocessing | None,
    head: NewHead | None,
    roster: Roster,
    interrupts: Interrupts,
) -> Unseen:
    loop, best = outcome.loop, outcome.last.logbook.best
    net, total, seed = cast(Network, loop.objective.model), loop.data.total, loop.config.learning.seed

    def scored(params: PyTree, data: Examples, rows: np.ndarray, method: str | None) -> Unseen:
        rows = rows[some_rows(len(rows), _MOST_SCORED if method else _IN_SAMPLE)]
        x, y = _rows(data, rows)
        blocks = outputs_in_blocks(net, params, x, preprocessing, mirror=loop.objective.mirror)
        return Unseen(np.concatenate(list(blocks)), y, rows, method)

    if (val := loop.evaluation.val) is not None:
        return scored(best, val, np.arange(val.total), VALIDATION)
    # A twin of a large network would take minutes.
    if head and (loop.config.transfer.exact_head or loop.objective.pretrained):
        method = "leave-one-group-out" if roster.is_grouped else "leave-one-out"
        method += "" if loop.config.transfer.exact_head else " of the head before training"
        return Unseen(head.solution.left_out, head.targets, head.rows, method)
    passes, share = loop.solver.position(outcome.last.state, total), _twin_share(loop.config, total)
    split = functools.partial(
        by_groups, loop.evaluation.task.held_out, on_host(loop.data.y)[:total], roster.groups, 1 - share
    )
    held_count = split(seed).sum()
    is_brief = loop.solver.unit == "epoch" and passes <= _FEW_EPOCHS and total >= _IN_SAMPLE
    if not held_count or not passes or (is_brief and not loop.config.learning.estimate):
        return scored(best, loop.data, np.arange(total), None)

    def twins_scores(held: np.ndarray) -> Unseen:
        params = head.among(~held).fitted(loop.params, head_place(net)) if head else loop.params
        scaling = scaling_of(preprocessing, loop.config.hardware.dtype)
        twin = _twin(loop, params, np.flatnonzero(~held), passes, share, scaling)
        timer = interrupts.around(run_timed)
        last = follow(twin, twin.snapshots(twin.begun(timer), timer), [interrupts])
        if last.status == Status.INTERRUPTED:
            raise KeyboardInterrupt
        params, _ = twin.completed(twin.solver.result(last.state))
        method = f"a twin that learnt from {share:.0%} of the data"
        return scored(jax.device_get(params), loop.data, np.flatnonzero(held), method)

    notice(f"without --val, a twin is trained on {share:.0%} of the data and scored on the rest")
    # A head alone trains in a moment, so a small set can afford twins on further splits.
    repeats = min(math.ceil(_ENOUGH / held_count), _MOST_TWINS) if weighted_layers(net.layers) == 1 else 1
    z, y, rows, methods = zip(*(twins_scores(split(seed + i)) for i in range(repeats)), strict=True)
    return Unseen(np.concatenate(z), np.concatenate(y), np.concatenate(rows), methods[0])
