"""`cnn_train` and `cnn_predict`. As in MATLAB, they preprocess nothing, and planes go column by column."""

import dataclasses
import math
import os
import secrets
from typing import Any

import jax
import numpy as np

from simplenn_jax.base.errors import InputError, check_choice, notice, warn
from simplenn_jax.base.trees import count
from simplenn_jax.compat.log import Log
from simplenn_jax.config.config import configured, known_flags
from simplenn_jax.config.options import read_flags
from simplenn_jax.data.images import clean_images
from simplenn_jax.data.labels import class_indices, classes_of, clean_labels
from simplenn_jax.data.limits import check_room
from simplenn_jax.models.network.network import Network, param_shapes
from simplenn_jax.runs.request import Request
from simplenn_jax.runs.stages.minimise import minimise
from simplenn_jax.runs.stages.opening import opened
from simplenn_jax.runs.stages.resolve import Problem
from simplenn_jax.store.networks import read_config
from simplenn_jax.tasks.classification import Classification
from simplenn_jax.trained.model import Model, load_model
from simplenn_jax.trained.outputs import outputs_in_blocks
from simplenn_jax.trained.start import check_outputs, run_key, seeded_params
from simplenn_jax.training.build import build_loop, objective_for
from simplenn_jax.training.peak import Workload
from simplenn_jax.training.plan import planned

_SOLVERS = {"1": "newton", "2": "sgd", "3": "adam"}
_TRAIN_OPTIONS = "s ftype gpu_use C GNsize iter_max xi CGmax lambda drop boost eta Jacobian bsize"
_TRAIN_OPTIONS += " epoch_max lr decay momentum"


def parse_options(options: str, known: str) -> dict[str, str]:
    """The pairs of an option string such as "-s 2 -drop 2/3"."""
    words = options.split()
    if len(words) % 2:
        raise InputError(f"each option needs a name and a value: {options!r}")
    for name in words[::2]:
        check_choice("option", name, [f"-{name}" for name in known.split()])
    return {name[1:]: value for name, value in zip(words[::2], words[1::2], strict=True)}


def _simplenn_defaults(solver: str, instances: int) -> dict[str, Any]:
    """Those in which simpleNN differs from `train`."""
    subsample = {"GNsize": math.ceil(instances / 20)} if solver == "newton" else {}
    return {"C": 0.01, "keep": "best"} | subsample


def _images(y: Any, Z: Any, net: Network, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    Z, labels = Z.toarray() if hasattr(Z, "toarray") else np.asarray(Z), clean_labels(y)
    rows, columns, channels = net.input_shape
    if Z.shape != (len(labels), size := math.prod(net.input_shape)):
        raise InputError(
            f"for {len(labels)} labels and this network Z must be {len(labels)}x{size}, not {Z.shape}"
        )
    clean_images(Z, (rows, columns, channels))  # Only to check: it would round float64.
    return np.ascontiguousarray(Z.reshape(-1, channels, columns, rows).transpose(0, 3, 2, 1), dtype), labels


def cnn_train(
    y: Any,
    Z: Any,
    y_v: Any,
    Z_v: Any,
    config_file: str | os.PathLike[str],
    options: str = "",
    seed: int | None = None,
) -> Model:
    """Train as simpleNN does, and print its log. `y_v` and `Z_v` may be None or empty.

    Without a seed, one is drawn and kept in `model.result`. On CPU the default is float64.
    """
    given = parse_options(options, _TRAIN_OPTIONS)
    kind, has_gpu = given.pop("s", "1"), jax.default_backend() != "cpu"
    gpu = given.pop("gpu_use", str(int(has_gpu)))
    ftype = given.pop("ftype", "0" if gpu == "1" else "1")
    for name, value, choices in (("-s", kind, _SOLVERS), ("-gpu_use", gpu, "01"), ("-ftype", ftype, "01")):
        check_choice(f"value of {name}", value, choices)
    if gpu == "1" and not has_gpu:
        raise InputError("-gpu_use 1 was given, but JAX finds no GPU")
    if gpu == "0" and has_gpu:
        notice("-gpu_use 0 is ignored; to train on the CPU, set JAX_PLATFORMS=cpu")
    seed = secrets.randbelow(2**31) if seed is None else seed
    flags = _simplenn_defaults(_SOLVERS[kind], len(clean_labels(y))) | given
    flags |= {"solver": _SOLVERS[kind], "seed": seed, "float64": ftype == "1"}
    config = configured(read_flags(flags, known_flags()))
    net, dtype = read_config(config_file), np.dtype(config.hardware.dtype)
    check_room([count(param_shapes(net))], dtype.itemsize, "the network")
    x, labels = _images(y, Z, net, dtype)
    classes, val = classes_of(labels), None
    check_outputs(net, classes)
    if y_v is not None and np.size(y_v) and Z_v is not None:
        x_v, labels_v = _images(y_v, Z_v, net, dtype)
        val = x_v, class_indices(labels_v, classes, "validation")
    with jax.enable_x64(dtype == np.float64):
        plan = planned(config, net, param_shapes(net, dtype), Workload.of(x, val and val[0]))
        start = seeded_params(seed, net, dtype), run_key(seed)
        data = x, class_indices(labels, classes, "training")
        loop = build_loop(plan, objective_for(config, net), Classification(classes), start, data, val)
        with opened(Problem(loop, {}), Request(watchers=[Log(print, matlab=True)])) as keeper:
            fit = minimise(keeper).fit()
    if fit.status.failed:
        warn(fit.status.message)
    model = Model(net, jax.device_get(fit.params), classes, reading={"pixel_order": "column"})
    return dataclasses.replace(
        model, result={"status": str(fit.status), "f": fit.f, "seed": seed}, history=fit.history
    )


def cnn_predict(
    y: Any, Z: Any, model: Model | str | os.PathLike[str], options: str = ""
) -> tuple[np.ndarray, float]:
    """The predicted labels, and the accuracy from 0 to 1. `model` may be a file."""
    model = model if isinstance(model, Model) else load_model(model)
    bsize = read_flags(parse_options(options, "bsize"), known_flags()).get("bsize")
    x, labels = _images(y, Z, model.net, jax.tree.leaves(model.params)[0].dtype)
    z = np.concatenate(list(outputs_in_blocks(model.net, model.params, x, None, bsize)))
    predicted = model.labels[z.argmax(1)]
    return predicted, float(np.mean(predicted == labels))
