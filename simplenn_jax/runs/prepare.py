"""Turning a `Job` into a loop that is ready to run, or refusing it. Nothing here writes a file."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from simplenn_jax.compiling import fixed_numerics
from simplenn_jax.data import preprocessing
from simplenn_jax.data.dataset import Dataset, required_labels
from simplenn_jax.data.labels import class_indices, classes_of
from simplenn_jax.errors import InputError, notice
from simplenn_jax.memory.peak import Workload
from simplenn_jax.network.description import describe
from simplenn_jax.network.layer import PyTree
from simplenn_jax.network.network import Network, init_params, param_shapes
from simplenn_jax.objective.examples import Examples, distribute
from simplenn_jax.objective.objective import mesh_of
from simplenn_jax.runs.fit import planned
from simplenn_jax.runs.job import Job, resolve_network
from simplenn_jax.runs.loop import Limits, Loop
from simplenn_jax.runs.model import Model, params_sha256, scaling_of
from simplenn_jax.runs.record import describe_data, environment
from simplenn_jax.runs.settings import to_settings
from simplenn_jax.solvers.newton import NewtonCG


class Prepared(NamedTuple):
    """It holds no host copy of the training images. `model` has the initial weights."""

    loop: Loop
    limits: Limits
    model: Model
    test: tuple[np.ndarray, np.ndarray] | None
    config: dict[str, Any]


def check_outputs(net: Network, labels: np.ndarray) -> None:
    if net.outputs != len(labels):
        raise InputError(
            f"the network's last layer has {net.outputs} outputs, but the data has {len(labels)} classes"
        )


def seeded_start(seed: int, net: Network, dtype: Any) -> tuple[PyTree, jax.Array]:
    """`init_params(jax.random.key(seed), net)`, and the key for everything after."""
    key = jax.random.key(seed, impl="threefry2x32")
    with fixed_numerics():
        # Layers fold their small numbers into the same key.
        return init_params(key, net, dtype), jax.random.fold_in(key, 2**31 - 1)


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
    return net, Workload(len(data) - share, data.dim, data.images.dtype, held_out, tested, job.options.stream)


def _blank_model(job: Job, net: Network, data: Dataset) -> Model:
    """The labels and preprocessing, without weights. `data` is what remains for training."""
    init, scale = job.init, job.options.scale
    if init and init.preprocessing and scale in (None, init.preprocessing.scale):
        scaling = init.preprocessing
        scaling.check(data.images, "new training")
    elif init and scale is None and preprocessing.default_scale(data.images) == 1:
        scaling = None
        notice("the initial model has no preprocessing, and takes these images as they are")
    else:
        scaling = preprocessing.learn(data.images, scale)
    reading = {
        key: value
        for key in ("pixel_order", "index_base")
        if (value := (job.data.source or {}).get(key)) is not None
    }
    return Model(net, None, _labels(job), scaling, job.options.loss, reading)


def _arrays(model: Model, data: Dataset, part: str) -> tuple[np.ndarray, np.ndarray]:
    if data.dim != model.net.input_shape:
        raise InputError(
            f"the {part} images have shape {data.dim}, but the training images {model.net.input_shape}"
        )
    if model.preprocessing and part != "training":
        model.preprocessing.check(data.images, part)
    return data.images, class_indices(required_labels(data), model.labels, part)


def _with_recorded_choices(job: Job, settings: Mapping[str, Any]) -> Job:
    """What the user left to the machine stays as the run first chose it."""
    options, solver = job.options, job.solver
    names = [name for name in ("chunk", "devices", "stream", "low_memory") if name in settings]
    chosen = {name: getattr(options, name) or settings[name] for name in names}
    stored = settings.get("product") == "stored"
    if isinstance(solver, NewtonCG) and solver.product is None and not (stored and options.matrix_free):
        solver = dataclasses.replace(solver, product=settings.get("product"))
    return dataclasses.replace(job, solver=solver, options=dataclasses.replace(options, **chosen))


def prepare(job: Job, recorded: Mapping[str, Any] | None = None) -> Prepared:
    """`recorded` is the config.json of the run that this one resumes or repeats."""
    job = job if recorded is None else _with_recorded_choices(job, recorded["settings"])
    options, data, val, test = job.options, job.data, job.val, job.test or job.data.test
    entries = {
        "data": describe_data(data),
        "val": None,
        "test": test and describe_data(test) | {"own": not job.test},
    }
    if isinstance(val, Dataset):
        entries["val"] = describe_data(val)
    elif val is not None:
        entries["val"] = {"share": float(val)}
        data, val = data.split(val, options.seed)
    net, work = network_and_workload(job)
    model, dtype = _blank_model(job, net, data), np.dtype(np.float64 if options.float64 else np.float32)
    training, held = _arrays(model, data, "training"), _arrays(model, val, "validation") if val else None
    tested = _arrays(model, test, "test") if test else None

    objective, shapes = options.objective(model.net), param_shapes(model.net, dtype)
    objective, solver, plan = planned(
        objective, job.solver, shapes, work, options.memory, options.matrix_free
    )
    if isinstance(solver, NewtonCG):
        solver = dataclasses.replace(solver, GNsize=solver.sample_size(len(data)))
    mesh, scale = mesh_of(objective), model.preprocessing and model.preprocessing.scale
    chosen = {name: plan[name] for name in ("chunk", "stream", "low_memory")}
    resolved = dataclasses.replace(options, devices=mesh.size, scale=scale, **chosen)
    config = {
        "settings": to_settings(solver, resolved),
        "network": describe(model.net),
        "data": entries,
        "initial_sha256": job.init and params_sha256(job.init.params),
        "predicted_peak_bytes": plan["peak_bytes"],
        **environment(),
    }

    def place(arrays: tuple[np.ndarray, np.ndarray]) -> Examples:
        return distribute(mesh, *arrays, scaling_of(model.preprocessing, dtype), plan["stream"])

    params, key = seeded_start(options.seed, net, dtype)
    params = jax.tree.map(lambda leaf: np.asarray(leaf, dtype), job.init.params if job.init else params)
    loop = Loop(objective, solver, params, place(training), place(held) if held else None, key)
    model = dataclasses.replace(model, params=params)
    return Prepared(loop, options.limits(solver), model, tested, json.loads(json.dumps(config)))
