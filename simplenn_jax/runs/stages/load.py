"""From a `Config` to its `Inputs`: the data in its final shape, the task and the initial model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from simplenn_jax.base.errors import InputError, notice, warn
from simplenn_jax.config.config import Config
from simplenn_jax.data.dataset import Dataset, checked_split, for_task, required_labels, sha256
from simplenn_jax.data.groups import in_groups_of
from simplenn_jax.data.images import Dim, check_dim
from simplenn_jax.data.kinds import CLASSIFICATION
from simplenn_jax.data.load import load_dataset
from simplenn_jax.data.readers.raw import Like
from simplenn_jax.data.resizing import Size, SizeRule, resized
from simplenn_jax.models.network.network import Network
from simplenn_jax.runs.stages.reading import Parts, Reader, read_parts, reread_parts
from simplenn_jax.store import files
from simplenn_jax.store.networks import declared_input, is_network_file
from simplenn_jax.store.record import Recorded
from simplenn_jax.tasks.task import Task, task_named
from simplenn_jax.trained.inputs import Inputs
from simplenn_jax.trained.model import Model, load_model
from simplenn_jax.trained.pretrained import load_pretrained

# From the pretrained model, if any, the rule that chooses a size where nothing else does.
Sizing = Callable[[Model | None], SizeRule]


def initial_model(config: Config, revision: str | None = None) -> Model | None:
    init, pretrained = config.sources.init, config.transfer.pretrained
    if pretrained is None:
        return init if isinstance(init, Model | None) else load_model(init)
    if init is not None or not isinstance(config.sources.net, Network | None):
        raise InputError("--pretrained sets the network and its weights, so leave out --init and --net")
    return load_pretrained(pretrained, revision)


def _size(config: Config, init: Model | None, sizing: Sizing | None) -> Size | SizeRule | None:
    """The size to bring the images to, or the rule that chooses it. A pretrained network takes any."""
    net, pretrained = config.sources.net, config.transfer.pretrained
    has_shape = init or config.reading.dim or (is_network_file(net) and declared_input(net))
    is_read = isinstance(config.sources.data, Dataset)
    if config.images.resize:
        return config.images.resize
    if sizing and (pretrained or not (has_shape or is_read)):
        return sizing(init)
    if init and (pretrained or init.reading.get("resize")):
        return init.net.input_shape[0], init.net.input_shape[1]
    return None


def _crops(config: Config, init: Model | None) -> bool:
    """A size that the user gives crops. A model, or data that is resized already, keeps its rule."""
    source = getattr(config.sources.data, "source", None) or {}
    if config.images.crop is not None:
        return config.images.crop
    if source.get("resize"):
        return source["crop"]
    return bool(config.images.resize or (init and init.reading.get("resize") and init.reading["crop"]))


def load(
    config: Config,
    read: Reader = load_dataset,
    sizing: Sizing | None = None,
    holding_out: Callable[[int, Model | None], float | None] | None = None,
) -> tuple[Config, Inputs]:
    """The `Config` comes back with the size of the images and the validation data settled.

    From the number of instances, `holding_out` may give a share to validate on, where there is no such data.
    """
    init = initial_model(config)
    size = _size(config, init, sizing)
    config = config.with_flags(crop=_crops(config, init))
    parts = read_parts(config, init, size, read)
    if not config.images.resize:
        size = (parts.data.source or {}).get("resize") or size
        config = config.with_flags(
            resize=size([parts.data.dim[:2]] * len(parts.data)) if callable(size) else size
        )
    if (
        holding_out
        and parts.val is None
        and parts.data.val is None
        and (share := holding_out(len(parts.data), init))
    ):
        config, parts = config.with_flags(val=share), parts._replace(val=share)
    inputs = _inputs(config, parts, init)
    _check_start(config, inputs)
    return config.with_flags(task=inputs.task.name), inputs


def reload(config: Config, recorded: Recorded, read: Reader = load_dataset) -> Inputs:
    """Those of a run that has begun before."""
    if config.sources.init is None and (recorded.folder / files.INITIAL).exists():
        init = load_model(recorded.folder / files.INITIAL)
    else:
        init = initial_model(config, (recorded.record.get("pretrained") or {}).get("revision"))
    return _inputs(config, reread_parts(config, recorded, read), init)


def _names(labels: np.ndarray) -> set[str]:
    return set(map(str, labels.tolist()))


def _task(config: Config, data: Dataset, init: Model | None) -> tuple[Task, bool]:
    """And whether the initial model needs a new head for it."""
    learning, transfer = config.learning, config.transfer
    required_labels(data)
    task = task_named(learning.task or str(data.task)).for_data(data)
    if learning.loss not in task.losses:
        raise InputError(f"the task {task.name} takes --loss {' or '.join(task.losses)}, not {learning.loss}")
    if learning.balance and task.name != CLASSIFICATION:
        raise InputError(f"--balance weights classes, which the task {task.name} does not have")
    needs_head = init is not None
    if init and not (transfer.new_head or transfer.pretrained) and init.task == task.name:
        needs_head = not _names(task.labels) <= _names(init.labels)
        task = task if needs_head else init.meaning
    return dataclasses.replace(task, balance=learning.balance), needs_head


def _warn_of_shared_groups(data: Dataset, other: Dataset | float | None, title: str) -> None:
    if isinstance(other, Dataset) and (count := in_groups_of(data.groups, other.groups, len(other)).sum()):
        warn(
            f"{count} of the {len(other)} {title} images share a group (--split_by) with training images, "
            f"so the {title} figures are too high for new groups"
        )


def _check_start(config: Config, inputs: Inputs) -> None:
    init, transfer = inputs.init, config.transfer
    if init is None:
        if transfer.freeze:
            warn("without --pretrained or --init, --freeze holds layers at their random weights")
    elif not inputs.needs_head:
        notice(
            "the initial model knows every label, so its head is kept; "
            "if they mean other classes now, add --new_head"
        )
    elif not transfer.pretrained:
        old, new = _names(init.labels), _names(inputs.task.labels)
        if old & new and old - new and not transfer.new_head:
            lost = ", ".join(sorted(old - new)[:20]) + (" and more" if len(old - new) > 20 else "")
            raise InputError(
                f"the new label {min(new - old)} needs a new head, which would forget {lost}; "
                "add images of those to the data, or give --new_head to forget them"
            )
        notice("the initial model gets a new head for the labels of this data")


def _chosen(given: Any, own: Dataset | None, title: str) -> Any:
    if given is None and own is not None and own.labels is None:
        notice(f"the {title} part has no labels, so it is not scored; `simplenn predict` labels it")
        return None
    return own if given is None else None if given is False else given


def _described(part: Dataset | float | None, own: Dataset | None = None) -> dict[str, Any] | None:
    if isinstance(part, Dataset):
        return {"sha256": sha256(part), "count": len(part), "source": part.source, "own": part is own}
    return None if part is None else {"share": float(part)}


def _reading(config: Config, data: Dataset, shape: Dim, resizes: bool) -> dict[str, Any]:
    """The arguments of `load_dataset` that read new data as the training data was read."""
    source = data.source or {}
    like = Like.of(source.get("like", ["rows"]))
    reading = {key: source[key] for key in ("pixel_order", "index_base") if source.get(key) is not None}
    if resizes or source.get("resize"):
        stored = list(source["dim"]) if "dim" in source and like.storage == "rows" else None
        reading |= {"resize": list(shape[:2]), "dim": stored}
    if data.task != CLASSIFICATION:
        reading |= {"task": data.task} | (
            {"label_column": list(names)} if (names := source.get("label_column")) else {}
        )
    return reading | {"crop": bool(config.images.crop), "like": [like.storage, list(shape), like.depth]}


def _inputs(config: Config, parts: Parts, init: Model | None) -> Inputs:
    data = parts.data
    val, test = _chosen(parts.val, data.val, "validation"), _chosen(parts.test, data.test, "test")
    description = {
        "data": _described(data),
        "val": _described(val, data.val),
        "test": _described(test, data.test),
    }
    read = tuple(file for part in (data, val, test) if isinstance(part, Dataset) for file in part.inputs)
    data = for_task(data, config.learning.task)
    task, needs_head = _task(config, data, init)
    _warn_of_shared_groups(data, val, "validation")
    _warn_of_shared_groups(data, test, "test")

    size = config.images.resize or (data.source or {}).get("resize")
    if init and not size and (config.transfer.pretrained or init.reading.get("resize")):
        size = init.net.input_shape[:2]
    shape = check_dim((*size, (init.net.input_shape if init else data.dim)[2])) if size else data.dim
    reading = _reading(config, data, shape, bool(size))

    places, val_places = np.arange(len(data)), np.arange(len(val) if isinstance(val, Dataset) else 0)
    if isinstance(val, float):
        seed = config.learning.seed if config.learning.split_seed is None else config.learning.split_seed
        held = checked_split(data, val, seed, task.held_out)
        data, val = data[~held], data[held]
        places, val_places = places[~held], places[held]

    def final(part: Dataset, title: str) -> Dataset:
        if part.dim != shape and not size:
            raise InputError(f"the {title} images have shape {part.dim}, but the training images {shape}")
        images = resized(part.images, shape, reading["crop"])
        required_labels(part)
        return dataclasses.replace(for_task(part, data.task), images=images, source={}, val=None, test=None)

    final_parts = final(data, "training"), val and final(val, "validation"), test and final(test, "test")
    return Inputs(*final_parts, places, val_places, task, init, needs_head, reading, description, read)
