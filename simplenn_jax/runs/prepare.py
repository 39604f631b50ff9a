"""Turning a `Job` into a loop that is ready to run, or refusing it. Nothing here writes to a run folder."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from simplenn_jax.base.backend import fixed_numerics
from simplenn_jax.base.errors import InputError, notice, warn
from simplenn_jax.base.mapped import gathered, is_mapped
from simplenn_jax.base.trees import PyTree, by_path
from simplenn_jax.data.dataset import Dataset, required_labels
from simplenn_jax.data.labels import class_indices
from simplenn_jax.models.network import freezing
from simplenn_jax.models.network.description import describe
from simplenn_jax.models.network.network import Network, init_params, param_shapes
from simplenn_jax.objective.objective import Objective, default_C
from simplenn_jax.runs.job import Job
from simplenn_jax.runs.start import given_parts, labels_and_network, needs_head, parts_of, starting_model
from simplenn_jax.store.record import describe_loop, with_recorded_choices
from simplenn_jax.tasks.heads import NewHead, head_sample
from simplenn_jax.trained.model import Model, params_sha256, scaling_of
from simplenn_jax.training.build import Arrays, build_loop
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.peak import Workload
from simplenn_jax.training.settings import Settings

# A whitening layer is fitted to images of about this many values in all.
_FITTED_VALUES = 2**21
_TWIN_SHARE, _BUDGETED_SHARE, _LEAST_BUDGETED = 0.8, 1 / 3, 600


class Start:
    """The first weights and the key, for a run on the rows of a mask. It holds no images."""

    params: PyTree
    key: jax.Array
    head: NewHead | None = None

    def __call__(self, mask: np.ndarray) -> tuple[PyTree, jax.Array]:
        return self.head.fitted(self.params, mask) if self.head else self.params, self.key


class Prepared(NamedTuple):
    """It holds no host copy of the training images."""

    loop: Loop
    classifier: Model  # Its `params` are those of the first layers, which the loop does not run.
    test: Arrays | None
    config: dict[str, Any]
    fitting_seconds: float  # Spent on the preprocessing, frozen layers and weights that are fitted.
    start: Start


def _keys(seed: int) -> tuple[jax.Array, jax.Array]:
    key = jax.random.key(seed, impl="threefry2x32")
    with fixed_numerics():  # Layers fold their small numbers into the same key.
        return key, jax.random.fold_in(key, 2**31 - 1)


def seeded_start(seed: int, net: Network, dtype: Any, images: Any = None) -> tuple[PyTree, jax.Array]:
    """`init_params(jax.random.key(seed), net)`, and the key for everything after."""
    first, rest = _keys(seed)
    return init_params(first, net, dtype, images=images), rest


def trained_part(net: Network, settings: Settings) -> tuple[Network, int]:
    """The network that the loop runs, and how many layers before it run only once."""
    held = freezing.frozen(net, settings.freeze)
    depth = 0 if settings.flip or settings.shift or settings.mirror else freezing.fixed_depth(held)
    return freezing.back(held, depth), depth


def twin_share(settings: Settings, total: int) -> float:
    """The share of the data for a twin that calibration trains. docs/curvature.md gives the reasons."""
    budgeted = settings.flags().get("horizon")
    return min(_TWIN_SHARE, max(_BUDGETED_SHARE, _LEAST_BUDGETED / total)) if budgeted else _TWIN_SHARE


def twin_instances(settings: Settings, total: int) -> int:
    """For a run without validation data. A pretrained network's twins are only heads, and do not count."""
    return round(twin_share(settings, total) * total) if settings.calibrate and not settings.pretrained else 0


def network_and_workload(job: Job) -> tuple[Network, Workload]:
    """What the loop will run, without running anything."""
    (net, depth), (val, test) = trained_part(labels_and_network(job)[1], job.settings), given_parts(job)
    share = round(val * len(job.data)) if isinstance(val, float) else 0
    held_out, images = len(val) if isinstance(val, Dataset) else share, job.data.images
    tested = 0 if test is None or depth or is_mapped(test.images) else len(test)
    dtype = job.settings.dtype if depth else images.dtype
    twin = twin_instances(job.settings, len(images)) if val is None else 0
    return net, Workload(
        len(images) - share, net.input_shape, dtype, held_out, tested, is_mapped(images), twin
    )


def _arrays(model: Model, data: Dataset, part: str) -> Arrays:
    images = model.preprocessing.on_its_scale(data.images, part) if model.preprocessing else data.images
    return images, class_indices(required_labels(data), model.labels, part)


def _objective(settings: Settings, net: Network, model: Model, depth: int, indices: np.ndarray) -> Objective:
    objective, counts = settings.objective(net), np.bincount(indices, minlength=net.outputs)
    if settings.balance:
        weights = len(indices) / np.count_nonzero(counts) / np.where(counts, counts, len(indices))
        objective = dataclasses.replace(objective, class_weights=weights.astype(settings.dtype))
    if freezing.weighted_layers(net.layers) == 1 and depth:  # Rounding a head's products gains no time.
        objective = dataclasses.replace(objective, bfloat16=False)
    elif settings.pretrained:
        anchor = model.params[depth:]  # Its head is still zero.
        body = anchor[: freezing.head_place(net)]
        objective = dataclasses.replace(objective, anchor=anchor, pretrained=tuple(by_path(body)))
    return objective


def _tell_of_the_start(job: Job) -> None:
    if job.init is None and job.settings.freeze:
        warn("without --pretrained or --init, --freeze holds layers at their random weights")
    elif job.init is not None and not needs_head(job):
        notice(
            "the initial model knows every label, so its head is kept; "
            "if they mean other classes now, add --new_head"
        )
    elif job.init is not None and not job.settings.pretrained:
        notice("the initial model gets a new head for the labels of this data")


def prepare(job: Job, recorded: Mapping[str, Any] | None = None) -> Prepared:
    """`recorded` is the config.json of the run that this one resumes or repeats."""
    job = dataclasses.replace(job, settings=with_recorded_choices(job.settings, recorded))
    parts, entries = parts_of(job, recorded)
    if job.settings.C is None:
        job = job.with_flags(C=default_C(len(parts.train)))
    settings, dtype, seconds = job.settings, job.settings.dtype, [0.0]
    if settings.patience and parts.val is None:
        raise InputError("--patience needs validation data; give --val, such as --val 0.1")
    _tell_of_the_start(job)

    def timed(function: Callable[..., Any], *arguments: Any) -> Any:
        began, result = time.perf_counter(), function(*arguments)
        seconds.append(time.perf_counter() - began)
        return result

    model: Model = timed(starting_model, job, parts.train)
    learnt, (net, depth) = model.preprocessing, trained_part(model.net, settings)
    images, indices = training = _arrays(model, parts.train, "training")
    validation = None if parts.val is None else _arrays(model, parts.val, "validation")
    tested = None if parts.test is None else _arrays(model, parts.test, "test")

    def first_params() -> PyTree:
        if model.params is not None:
            return model.params
        seeded_start(settings.seed, model.net, dtype)  # This compiles, which is no part of fitting.
        x = gathered(images, np.arange(0, len(images), -(-images.size // _FITTED_VALUES)))
        return timed(
            seeded_start, settings.seed, model.net, dtype, x / learnt.scale - learnt.mean if learnt else x
        )[0]

    def start() -> tuple[PyTree, jax.Array]:
        restart.params, restart.key = first_params()[depth:], _keys(settings.seed)[1]
        if needs_head(job):
            place, rows = freezing.head_place(model.net), head_sample(indices)
            x = (
                training[0][rows]
                if depth == place > 0
                else job.features.of(model, settings, place, images, rows)
            )
            restart.head = NewHead(place - depth, rows, x, indices[rows], settings.loss)
        return timed(restart, np.ones(len(indices), bool))

    restart = Start()
    if depth:
        model = model if model.params else dataclasses.replace(model, params=jax.device_get(first_params()))
        training = job.features.of(model, settings, depth, images), indices
        spent = job.features.seconds
        validation = validation and (job.features.of(model, settings, depth, validation[0]), validation[1])
        job.features.seconds = spent  # Validation is off the clock.

    loop = build_loop(
        dataclasses.replace(settings, scale=learnt and learnt.scale),
        _objective(settings, net, model, depth, indices),
        param_shapes(net, dtype),
        start,
        training,
        validation,
        None if depth else scaling_of(learnt, dtype),
        network_and_workload(job)[1].tested if tested else 0,
        0 if validation else twin_instances(settings, len(images)),
    )
    initial = job.init and params_sha256(job.init.params)
    config = describe_loop(
        loop, network=describe(model.net), data=entries, initial_sha256=initial, pretrained=model.pretrained
    )
    classifier = dataclasses.replace(model, params=tuple(model.params[:depth]) if depth else ())
    return Prepared(loop, classifier, tested, config, sum(seconds) + job.features.seconds, restart)
