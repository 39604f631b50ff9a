"""From a `Config` and its `Inputs` to a `Problem`, or a refusal. Nothing here writes to a run folder."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from simplenn_jax.base.errors import InputError, notice
from simplenn_jax.base.mapped import MOST_IN_MEMORY, gathered, is_mapped
from simplenn_jax.base.trees import PyTree, by_path
from simplenn_jax.config.config import Config
from simplenn_jax.data.copies import digests_of
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.models.network import freezing
from simplenn_jax.models.network.description import describe
from simplenn_jax.models.network.network import Network, param_shapes
from simplenn_jax.objective.objective import C_of, Objective
from simplenn_jax.runs.stages.roster import Roster, roster_of
from simplenn_jax.runs.stages.unseen import scores_unseen, twin_instances
from simplenn_jax.trained.features import NewHead, features_of, training_features
from simplenn_jax.trained.inputs import Inputs
from simplenn_jax.trained.model import Model, params_sha256
from simplenn_jax.trained.outputs import scaling_of
from simplenn_jax.trained.start import run_key, seeded_params, starting_model, trained_part
from simplenn_jax.training.build import Arrays, build_loop, objective_for
from simplenn_jax.training.horizon import Afterwork
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.peak import Workload
from simplenn_jax.training.plan import planned

# A whitening layer is fitted to images of about this many values in all.
_FITTED_VALUES = 2**21
# What the trials by which `auto` chooses leave behind.
_TRIALS_BYTES = 130 * 2**20


class Problem(NamedTuple):
    """A run that is ready to begin. It holds no host copy of the training images."""

    loop: Loop
    description: dict[str, Any]  # Of the data and the network, for config.json.
    model: Model | None = None  # Its `params` are those of the first layers, which the loop does not run.
    init: Model | None = None
    head: NewHead | None = None
    test: Arrays | None = None
    files: tuple[Any, ...] = ()  # Those that the data was read from.
    afterwork: Afterwork = Afterwork()
    roster: Roster | None = None

    @property
    def initial_weights(self) -> PyTree:
        return self.init and self.init.net.with_own_paths(self.init.params)

    def trained(self, params: PyTree) -> Model:
        """The model with these weights of the loop."""
        assert self.model is not None
        return dataclasses.replace(self.model, params=(*self.model.params, *params))


def workload_of(config: Config, inputs: Inputs, net: Network, depth: int) -> Workload:
    """`net` and `depth` are what `trained_part` gives."""
    images, test, count = inputs.train.images, inputs.test, len(inputs.train)
    work = Workload.of(images, None if inputs.val is None else inputs.val.images)
    if depth:
        dtype = np.dtype(config.hardware.dtype)
        mapped = count * math.prod(net.input_shape) * dtype.itemsize > MOST_IN_MEMORY
        work = work._replace(instance=jax.ShapeDtypeStruct(net.input_shape, dtype), mapped=mapped)
    tested = 0 if test is None or depth or is_mapped(test.images) else len(test)
    other_bytes = _TRIALS_BYTES * config.counts_waiting
    return work._replace(
        other_bytes=other_bytes, tested=tested, twin=0 if inputs.val else twin_instances(config, count)
    )


def _on_its_scale(inputs: Inputs, model: Model) -> Inputs:
    def converted(part: Dataset, title: str) -> Dataset:
        images = model.preprocessing.on_its_scale(part.images, title) if model.preprocessing else part.images
        return dataclasses.replace(part, images=images)

    return dataclasses.replace(
        inputs,
        train=converted(inputs.train, "training"),
        val=inputs.val and converted(inputs.val, "validation"),
        test=inputs.test and converted(inputs.test, "test"),
    )


def _objective(config: Config, inputs: Inputs, model: Model, net: Network, depth: int) -> Objective:
    objective = inputs.task.with_loss(objective_for(config, net), targets := inputs.targets)
    objective = dataclasses.replace(objective, C=C_of(objective, targets, len(targets)))
    if freezing.weighted_layers(net.layers) == 1 and depth:  # Rounding a head's products gains no time.
        anchor = model.params[depth:] if config.transfer.anchor and not inputs.needs_head else None
        return dataclasses.replace(objective, bfloat16=False, anchor=anchor)
    if config.transfer.is_anchored:
        anchor = model.params[depth:]  # A new head is still zero.
        body = tuple(by_path(anchor[: freezing.head_place(net)]))
        return dataclasses.replace(objective, anchor=anchor, pretrained=body)
    return objective


def _drawn_params(config: Config, model: Model, images: np.ndarray) -> PyTree:
    x = gathered(images, np.arange(0, len(images), -(-images.size // _FITTED_VALUES)))
    x = x / model.preprocessing.scale - model.preprocessing.mean if model.preprocessing else x
    return jax.device_get(seeded_params(config.learning.seed, model.net, config.hardware.dtype, x))


def _with_memory_of(model: Model, inputs: Inputs) -> Model:
    """It knows its training images, and those of the model that it starts from."""
    earlier = [] if inputs.init is None or inputs.init.seen is None else [inputs.init.seen]
    model = dataclasses.replace(model, seen=np.unique(np.concatenate([inputs.digests, *earlier])))
    if inputs.val and (copies := model.copies(inputs.val.images).sum()):
        notice(f"{copies} of the {len(inputs.val)} validation images are exact copies of training images")
    return model


def _afterwork(config: Config, inputs: Inputs) -> Afterwork:
    count = len(inputs.train)
    twin = 0 if inputs.val else twin_instances(config, count)
    scored = len(inputs.test or ()) + scores_unseen(config) * len(inputs.val or range(twin and count - twin))
    return Afterwork(scored * (1 + config.images.mirror), twin / count)


def _check_options(config: Config, inputs: Inputs, net: Network, depth: int) -> None:
    """`net` and `depth` are what `trained_part` gives."""
    if config.limits.patience and inputs.val is None:
        raise InputError("--patience needs validation data; give --val, such as --val 0.1")
    if config.limits.keep == "gain" and inputs.val is None:
        raise InputError("--keep gain needs validation data; give --val, such as --val 0.1")
    if (config.transfer.anchor or config.transfer.exact_head) and inputs.init is None:
        raise InputError("--anchor and --exact_head need a model to start from; give --init or --pretrained")
    if config.transfer.exact_head and not (
        depth and freezing.head_place(net) == 0 and config.learning.loss == "mse"
    ):
        raise InputError(
            "--exact_head needs --freeze all and --loss mse, and no flips, shifts, mirroring or dropout"
        )


def _afresh_if_possible(config: Config, inputs: Inputs) -> Inputs:
    """An exact head need not remember what the initial model learnt, if all those images are here again."""
    if config.transfer.exact_head and inputs.init and inputs.init.seen is not None:
        held_out = [digests_of(inputs.val.images)] if inputs.val else []
        if np.isin(inputs.init.seen, np.concatenate([inputs.digests, *held_out])).all():
            return dataclasses.replace(inputs, needs_head=True)
    return inputs


def resolve(config: Config, inputs: Inputs) -> Problem:
    inputs = _afresh_if_possible(config, inputs)
    model = starting_model(config, inputs)
    inputs = _on_its_scale(inputs, model)

    net, depth = trained_part(config, model.net)
    _check_options(config, inputs, net, depth)
    asked = config
    objective = _objective(config, inputs, model, net, depth)
    config = config.with_flags(C=objective.C, scale=model.preprocessing and model.preprocessing.scale)
    dtype = np.dtype(config.hardware.dtype)
    plan = planned(
        config,
        net.in_groups(objective.group),
        param_shapes(net, dtype),
        workload_of(config, inputs, net, depth),
    )

    x, everything = inputs.train.images, np.arange(len(inputs.train))
    if model.params is None:
        model = dataclasses.replace(model, params=_drawn_params(config, model, x))
    if depth:
        x = training_features(config, inputs, model, depth, everything)
    head, params = None, model.params[depth:]
    if inputs.needs_head or config.transfer.exact_head:
        head = NewHead.of(asked, inputs, model, depth)
        params = head.fitted(params, freezing.head_place(net))
    if head and config.transfer.exact_head:
        objective = dataclasses.replace(objective, C=head.solution.C)
        plan = plan._replace(config=plan.config.with_flags(C=head.solution.C))

    def arrays(part: Dataset, title: str, depth: int) -> Arrays:
        images = features_of(config, model, depth, part.images) if depth else part.images
        return images, inputs.task.targets(part, title)

    start = params, run_key(config.learning.seed)
    val = None if inputs.val is None else arrays(inputs.val, "validation", depth)
    test = None if inputs.test is None else arrays(inputs.test, "test", 0)
    scaling = None if depth else scaling_of(model.preprocessing, dtype)
    loop = build_loop(plan, objective, inputs.task, start, (x, inputs.targets), val, scaling)
    description = {
        "network": describe(model.net),
        "data": inputs.description,
        "initial_sha256": inputs.init and params_sha256(inputs.init.params),
        "pretrained": model.pretrained,
    }
    front = dataclasses.replace(_with_memory_of(model, inputs), params=model.params[:depth], C=objective.C)
    return Problem(
        loop,
        description,
        front,
        inputs.init,
        head,
        test,
        inputs.files,
        _afterwork(config, inputs),
        roster_of(inputs),
    )
