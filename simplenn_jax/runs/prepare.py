"""Turning a `Job` into a loop that is ready to run, or refusing it. Nothing here writes a file."""

import dataclasses
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from simplenn_jax.base.compiling import fixed_numerics
from simplenn_jax.base.errors import InputError, notice
from simplenn_jax.base.trees import PyTree
from simplenn_jax.data import preprocessing
from simplenn_jax.data.dataset import Dataset, required_labels
from simplenn_jax.data.labels import class_indices, classes_of
from simplenn_jax.models.network.description import describe
from simplenn_jax.models.network.network import Network, init_params, param_shapes
from simplenn_jax.runs.classifier import Model, params_sha256, scaling_of
from simplenn_jax.runs.folder.record import describe_data, describe_loop, with_recorded_choices
from simplenn_jax.runs.job import Job, resolve_network
from simplenn_jax.training.build import build_loop
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.peak import Workload

# A whitening layer is fitted to images of about this many values in all.
_FITTED_VALUES = 2**21


class Prepared(NamedTuple):
    """It holds no host copy of the training images. `classifier` has no weights yet."""

    loop: Loop
    classifier: Model
    test: tuple[np.ndarray, np.ndarray] | None
    config: dict[str, Any]
    fitting_seconds: float  # Spent on the preprocessing, and on weights that are fitted to the data.


def check_outputs(net: Network, labels: np.ndarray) -> None:
    if net.outputs != len(labels):
        raise InputError(
            f"the network's last layer has {net.outputs} outputs, but the data has {len(labels)} classes"
        )


def seeded_start(seed: int, net: Network, dtype: Any, images: Any = None) -> tuple[PyTree, jax.Array]:
    """`init_params(jax.random.key(seed), net)`, and the key for everything after."""
    key = jax.random.key(seed, impl="threefry2x32")
    with fixed_numerics():
        # Layers fold their small numbers into the same key.
        return init_params(key, net, dtype, images=images), jax.random.fold_in(key, 2**31 - 1)


def _labels(job: Job) -> np.ndarray:
    labels = classes_of(required_labels(job.data))
    if job.init and (unknown := set(labels.tolist()) - set(job.init.labels.tolist())):
        raise InputError(f"the data has labels that the initial model lacks: {sorted(unknown)[:10]}")
    return job.init.labels if job.init else labels


def network_and_workload(job: Job) -> tuple[Network, Workload]:
    data, init, labels = job.data, job.init, _labels(job)
    net = init.net if init and job.net is None else resolve_network(job.net, data.dim, len(labels))
    if init and init.net != net:
        raise InputError("the initial model has another network than the one given; leave out --net")
    if net.input_shape != data.dim:
        raise InputError(
            f"the network takes images of shape {net.input_shape}, but the data's are {data.dim}"
        )
    check_outputs(net, labels)
    share = round(job.val * len(data)) if isinstance(job.val, float) else 0
    held_out, tested = (
        len(job.val) if isinstance(job.val, Dataset) else share,
        len(job.test or data.test or ()),
    )
    return net, Workload(len(data) - share, data.dim, data.images.dtype, held_out, tested)


def _blank_classifier(job: Job, net: Network, data: Dataset) -> Model:
    """The labels and preprocessing, without weights. `data` is what remains for training."""
    init, scale = job.init, job.settings.scale
    if init and init.preprocessing and scale in (None, init.preprocessing.scale):
        scaling = init.preprocessing
        scaling.check(data.images, "new training")
    elif init and scale is None and preprocessing.default_scale(data.images) == 1:
        scaling = None
        notice("the initial model has no preprocessing, and takes these images as they are")
    else:
        scaling = preprocessing.learn(data.images, scale, job.settings.channel_mean)
    reading = {
        key: value
        for key in ("pixel_order", "index_base")
        if (value := (job.data.source or {}).get(key)) is not None
    }
    return Model(net, None, _labels(job), scaling, job.settings.loss, reading, mirror=job.settings.mirror)


def _arrays(classifier: Model, data: Dataset, part: str) -> tuple[np.ndarray, np.ndarray]:
    if data.dim != classifier.net.input_shape:
        raise InputError(
            f"the {part} images have shape {data.dim}, but the training images {classifier.net.input_shape}"
        )
    if classifier.preprocessing and part != "training":
        classifier.preprocessing.check(data.images, part)
    return data.images, class_indices(required_labels(data), classifier.labels, part)


def prepare(job: Job, recorded: Mapping[str, Any] | None = None) -> Prepared:
    """`recorded` is the config.json of the run that this one resumes or repeats."""
    settings = with_recorded_choices(job.settings, recorded)
    data, val, test = job.data, job.val, job.test or job.data.test
    entries = {
        "data": describe_data(data),
        "val": None,
        "test": test and describe_data(test) | {"own": not job.test},
    }
    if isinstance(val, Dataset):
        entries["val"] = describe_data(val)
    elif val is not None:
        entries["val"] = {"share": float(val)}
        data, val = data.split(val, settings.seed)
    net, dtype = network_and_workload(job)[0], settings.dtype
    began = time.perf_counter()
    classifier = _blank_classifier(job, net, data)
    learnt, fitting = classifier.preprocessing, [time.perf_counter() - began]
    training = _arrays(classifier, data, "training")
    validation = _arrays(classifier, val, "validation") if val else None
    tested = _arrays(classifier, test, "test") if test else None

    def start() -> tuple[PyTree, jax.Array]:
        _, key = seeded_start(settings.seed, net, dtype)  # This compiles, which is no part of fitting.
        if job.init:
            return jax.tree.map(
                lambda leaf: np.asarray(leaf, dtype), net.with_own_paths(job.init.params)
            ), key
        began, x = time.perf_counter(), data.images[:: -(-data.images.size // _FITTED_VALUES)]
        params, _ = seeded_start(settings.seed, net, dtype, x / learnt.scale - learnt.mean if learnt else x)
        fitting.append(time.perf_counter() - began)
        return params, key

    settings, scaling = (
        dataclasses.replace(settings, scale=learnt and learnt.scale),
        scaling_of(learnt, dtype),
    )
    loop = build_loop(
        settings,
        settings.objective(net),
        param_shapes(net, dtype),
        start,
        training,
        validation,
        scaling,
        len(test or ()),
    )
    initial = job.init and params_sha256(job.init.params)
    config = describe_loop(loop, network=describe(net), data=entries, initial_sha256=initial)
    return Prepared(loop, classifier, tested, config, sum(fitting))
