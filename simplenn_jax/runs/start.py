"""What a job starts from: its parts in their final shape, its labels and its preprocessing."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from simplenn_jax.base.errors import InputError, notice, warn
from simplenn_jax.data import preprocessing
from simplenn_jax.data.dataset import Dataset, required_labels
from simplenn_jax.data.images import Dim, check_dim
from simplenn_jax.data.labels import classes_of
from simplenn_jax.data.readers.raw import Like
from simplenn_jax.data.resizing import resized
from simplenn_jax.models.network.freezing import head_place, with_head
from simplenn_jax.models.network.layer import Weights
from simplenn_jax.models.network.network import Network, param_shapes
from simplenn_jax.runs.job import Job, resolve_network
from simplenn_jax.store.record import describe_data
from simplenn_jax.trained.model import Model


class Parts(NamedTuple):
    train: Dataset
    val: Dataset | None
    test: Dataset | None


def check_outputs(net: Network, labels: np.ndarray) -> None:
    if net.outputs != len(labels):
        raise InputError(
            f"the network's last layer has {net.outputs} outputs, but the data has {len(labels)} classes"
        )


def input_shape(job: Job) -> Dim:
    """A pretrained network takes any size, and by default its own."""
    size, init = job.settings.resize or (job.data.source or {}).get("resize"), job.init
    if init and (size or job.settings.pretrained or init.reading.get("resize")):
        return check_dim((*(size or init.net.input_shape[:2]), init.net.input_shape[2]))
    return check_dim((*size, job.data.dim[2])) if size else job.data.dim


def needs_head(job: Job) -> bool:
    if job.init is None:
        return False
    known = set(map(str, job.init.labels.tolist()))
    new = not known.issuperset(map(str, np.unique(required_labels(job.data)).tolist()))
    return new or job.settings.new_head or bool(job.settings.pretrained)


def labels_and_network(job: Job) -> tuple[np.ndarray, Network]:
    init, labels, shape = job.init, classes_of(required_labels(job.data)), input_shape(job)
    if init is None:
        net = resolve_network(job.net, shape, len(labels))
    else:
        net = Network(shape, init.net.layers) if job.settings.pretrained else init.net
        labels, net = (labels, with_head(net, len(labels))) if needs_head(job) else (init.labels, net)
        if job.net is not None and resolve_network(job.net, shape, len(labels)) != net:
            raise InputError("the initial model has another network than the one given; leave out --net")
    if net.input_shape != shape:
        raise InputError(f"the network takes images of shape {net.input_shape}, but the data's are {shape}")
    check_outputs(net, labels)
    return labels, net


def given_parts(
    job: Job, recorded: Mapping[str, Any] | None = None
) -> tuple[Dataset | float | None, Dataset | None]:
    """The validation and test data. A `recorded` run that lacked one of DATA's own parts stays without it."""

    def own(name: str, title: str, part: Dataset | None) -> Dataset | None:
        if part is not None and part.labels is None:
            notice(f"the {title} part has no labels, so it is not scored; `simplenn predict` labels it")
            return None
        return part if recorded is None or recorded["data"][name] else None

    val = own("val", "validation", job.data.val) if job.val is None else job.val
    return None if isinstance(val, str) else val, job.test or own("test", "test", job.data.test)


def _final_parts(job: Job, val: Dataset | float | None, test: Dataset | None) -> Parts:
    data, shape = job.data, input_shape(job)
    if not isinstance(val, Dataset | None):
        data, val = data.split(val, job.settings.seed)
    resizes = job.settings.resize or job.settings.pretrained or shape != data.dim

    def final(part: Dataset, name: str) -> Dataset:
        if part.dim != shape and not resizes:
            raise InputError(f"the {name} images have shape {part.dim}, but the training images {shape}")
        return (
            part if part.dim == shape else Dataset(resized(part.images, shape, True), part.labels, source={})
        )

    return Parts(final(data, "training"), val and final(val, "validation"), test and final(test, "test"))


def training_part(job: Job) -> Dataset:
    """That of `parts_of`, without hashing the data."""
    return _final_parts(job, *given_parts(job)).train


def parts_of(job: Job, recorded: Mapping[str, Any] | None = None) -> tuple[Parts, dict[str, Any]]:
    """With their description for config.json, which is of the data as it was given."""
    val, test = given_parts(job, recorded)
    entries = {
        "data": describe_data(job.data),
        "val": None,
        "test": test and describe_data(test) | {"own": not job.test},
    }
    if isinstance(val, Dataset):
        entries["val"] = describe_data(val) | {"own": val is job.data.val}
    elif val is not None:
        entries["val"] = {"share": float(val)}
    return _final_parts(job, val, test), entries


def _preprocessing(job: Job, data: Dataset) -> preprocessing.Preprocessing | None:
    init, scale = job.init, job.settings.scale
    if init and init.preprocessing and job.settings.pretrained:
        if (low := preprocessing.value_range(data.images)[0]) < 0:
            warn(
                f"the pixels go down to {low:g}, but a pretrained network takes them from 0 up, "
                "and standardises them itself"
            )
        scale = scale or (
            255.0
            if (job.data.names is not None and data.images.dtype == np.uint8)
            else preprocessing.default_scale(data.images)
        )
        mean = np.broadcast_to(init.preprocessing.mean[0, 0], data.dim)
        return preprocessing.Preprocessing(scale, mean, preprocessing.value_range(data.images)[1])
    if init and init.preprocessing and scale in (None, init.preprocessing.scale):
        return init.preprocessing
    if init and scale is None and preprocessing.default_scale(data.images) <= 1:
        notice("the initial model has no preprocessing, and takes these images as they are")
        return None
    return preprocessing.learn(data.images, scale, job.settings.channel_mean)


def _reading(job: Job, shape: Dim) -> dict[str, Any]:
    """The arguments of `load_dataset` that read new data as the training data was read."""
    source = job.data.source or {}
    like = Like.of(source.get("like", ["rows"]))._replace(shape=shape)
    reading = {key: source[key] for key in ("pixel_order", "index_base") if source.get(key) is not None}
    if source.get("resize") or job.settings.resize or job.settings.pretrained or shape != job.data.dim:
        reading |= {
            "resize": list(shape[:2]),
            "dim": list(source["dim"]) if "dim" in source and like.storage == "rows" else None,
        }
    return reading | {"like": [like.storage, list(shape), *like[2:]]}


def starting_model(job: Job, data: Dataset) -> Model:
    """`data` is what remains for training. Without `init` it has no weights, and a new head is all zeros."""
    (labels, net), init, settings, params = labels_and_network(job), job.init, job.settings, None
    if init is not None:
        params = list(init.net.with_own_paths(init.params))
        if needs_head(job):
            kernel, bias = param_shapes(net)[place := head_place(net)]
            params[place] = Weights(np.zeros(kernel.shape), np.zeros(bias.shape))
        params = jax.tree.map(lambda leaf: np.asarray(leaf, settings.dtype), tuple(params))
    model = Model(
        net, params, labels, _preprocessing(job, data), settings.loss, _reading(job, input_shape(job))
    )
    return dataclasses.replace(
        model, C=settings.C, mirror=settings.mirror, pretrained=init and init.pretrained
    )
