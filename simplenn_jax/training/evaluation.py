"""How good some weights are, on the training and the validation data."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simplenn_jax.base.compiling import call
from simplenn_jax.base.errors import InputError
from simplenn_jax.base.instances import batch_of
from simplenn_jax.base.trees import PyTree
from simplenn_jax.objective.examples import Examples, evenly
from simplenn_jax.objective.objective import Objective, for_inputs
from simplenn_jax.objective.values import Score, penalty, score
from simplenn_jax.tasks.task import Merit, Task
from simplenn_jax.training.hosts import on_host

# From some weights to numbers by name.
Metrics = Callable[[PyTree], Mapping[str, Any]]


class Scores(NamedTuple):
    f: float
    loss: float  # The mean, without the regulariser.
    loss_error: float  # Its standard error.
    decided: tuple[Any, Any] | None  # The task's decisions, and the targets.


def _scored(objective: Objective, params: PyTree, data: Examples, decide: Any) -> tuple[Array, Score]:
    found = score(objective, params, data, decide)
    return found.loss + penalty(objective, data, params), found


@functools.cache
def _sampler(most: int) -> Callable[[Examples], Examples]:
    return functools.partial(evenly, most=most)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    task: Task
    objective: Objective
    data: Examples
    val: Examples | None
    f_sample: int | None
    metrics: Metrics | None = None

    def _scores(self, objective: Objective, params: PyTree, data: Examples) -> Scores:
        decide = jax.tree_util.Partial(self.task.decisions)
        f, found = call(_scored, objective, params, data, decide, backend=data.execution.backend)
        loss = float(found.loss)
        variance = max(float(found.squared_loss) - loss * loss, 0)
        decided = None
        if found.rows is not None:
            decisions, targets, counted = map(on_host, found.rows)
            decided = decisions[counted], targets[counted]
        return Scores(float(f), loss, math.sqrt(variance / int(data.count)), decided)

    def on_training(self, params: PyTree, most: int | None = None) -> Scores:
        """On `f_sample` instances, or else on `most`, or else on all."""
        data, most = self.data, self.f_sample or most
        if most is not None and most < data.total:
            data = call(_sampler(most), data, backend=data.execution.backend)
        # Mirroring belongs to prediction, and is no part of f.
        return self._scores(dataclasses.replace(self.objective, mirror=False), params, data)

    def on_validation(self, params: PyTree) -> Scores:
        assert self.val is not None
        objective, instance = self.objective, self.val.instance
        if instance != self.data.instance:  # A function may take inputs of another shape.
            objective = for_inputs(objective, params, batch_of(instance, 1))
        return self._scores(objective, params, self.val)

    def validated(self, params: PyTree) -> tuple[dict[str, Any], Merit | None]:
        """The figures for a record, and the merit. The task's first metric is there even without a value."""
        figures: dict[str, Any] = {f"val_{self.task.metrics[0].name}": None}
        if self.val is None:
            return figures, None
        found, merit = self.on_validation(params), None
        if found.decided is not None:
            named = self.task.figures(*found.decided).items()
            figures |= {f"val_{name}": float(value) for name, value in named if value is not None}
            merit = self.task.merit(*found.decided)
        if merit is None:
            return figures | {"val_loss": found.loss}, Merit(-found.loss, found.loss_error)
        return figures, merit

    def measured(self, params: PyTree, record: Mapping[str, Any]) -> dict[str, float | None]:
        """The user's metrics, to go into `record`. JSON has no NaN, so None stands for what is not finite."""
        found = {} if self.metrics is None else self.metrics(jax.tree.map(jnp.asarray, params))
        if not isinstance(found, Mapping):
            raise InputError(f"metrics must give a dict of numbers, not {type(found).__name__}")
        for name, value in found.items():
            if not isinstance(name, str) or name in record:
                raise InputError(
                    f"a metric cannot be named {name!r}; records hold {', '.join(record)} already"
                )
            if np.shape(value) or np.asarray(value).dtype.kind not in "biuf":
                raise InputError(f"the metric {name} must be one number, not {value!r:.60}")
        return {name: float(value) if np.isfinite(value) else None for name, value in found.items()}
