"""From a plan and arrays to a loop that is ready to run."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simplenn_jax.base.backend import current_backend, with_kernels
from simplenn_jax.base.compiling import make_room
from simplenn_jax.base.errors import InputError, notice
from simplenn_jax.base.trees import PyTree
from simplenn_jax.config.config import Config
from simplenn_jax.kernels.compiled import kernels_for, why_missing
from simplenn_jax.models.network.network import Network
from simplenn_jax.objective.augment import Augment
from simplenn_jax.objective.examples import Instances, Scaling, distribute
from simplenn_jax.objective.execution import execution_for, replicate
from simplenn_jax.objective.objective import Objective, model_of
from simplenn_jax.tasks.task import Task
from simplenn_jax.training.evaluation import Evaluation, Metrics
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.plan import Plan

# Inputs and targets.
Arrays = tuple[np.ndarray, np.ndarray]


@functools.cache  # It is said once.
def _tell_of_missing_kernels() -> None:
    if jax.default_backend() == "cpu" and (cause := why_missing()):
        notice(f"the compiled kernels would make training faster, but {cause}")


@contextlib.contextmanager
def numerics_of(config: Config) -> Iterator[None]:
    """The precision and the kernels for every program of a run, those of its test too."""
    if config.hardware.kernels == "auto":
        _tell_of_missing_kernels()
    with jax.enable_x64(config.hardware.float64), with_kernels(kernels_for(config.hardware.kernels)):
        yield


def objective_for(config: Config, net: Network) -> Objective:
    images, learning = config.images, config.learning
    if images.shift >= min(net.input_shape[:2]):
        raise InputError(f"a shift of {images.shift} moves images of shape {net.input_shape} out of sight")
    if images.alternate and not (images.flip and config.solver.unit == "epoch"):
        notice("--alternate has no effect without --flip and a solver that walks through epochs")
    augment = Augment(images.flip, images.shift, images.reflect, images.alternate)
    return Objective(
        net,
        learning.loss,
        learning.C,
        augment=augment if images.flip or images.shift else None,
        smoothing=learning.smoothing,
        group=learning.group,
        mirror=images.mirror,
        bfloat16=config.hardware.bfloat16,
    )


def build_loop(
    plan: Plan,
    objective: Objective,
    task: Task,
    start: tuple[PyTree, Array],
    training: Arrays | Instances,
    validation: Arrays | Instances | None = None,
    scaling: Scaling | None = None,
    metrics: Metrics | None = None,
) -> Loop:
    """Place checked arrays on the devices. `start` has the first weights and the key."""
    make_room()
    hardware = plan.config.hardware
    backend = current_backend()._replace(fast_math=hardware.fast_math, low_memory=hardware.low_memory)
    backend = backend._replace(kernels=kernels_for(hardware.kernels))
    execution = execution_for(model_of(objective), hardware.chunk, hardware.devices, backend)
    data = distribute(execution, *training, scaling=scaling, stream=hardware.stream)
    val = validation and distribute(execution, *validation, scaling=scaling, stream=hardware.stream)
    objective = dataclasses.replace(objective, anchor=replicate(execution.mesh, objective.anchor))
    evaluation = Evaluation(task, objective, data, val, hardware.f_sample, metrics)

    params, key = start
    key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
    bits = replicate(execution.mesh, jax.random.key_data(key))
    key = jax.random.wrap_key_data(bits, impl=jax.random.key_impl(key))
    return Loop(plan.config, objective, data, jax.device_get(params), key, evaluation, plan.peak.total)
