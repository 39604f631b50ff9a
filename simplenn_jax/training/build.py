"""The one function that turns settings and arrays into a loop that is ready to run."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from simplenn_jax.base.backend import current_backend
from simplenn_jax.base.compiling import make_room
from simplenn_jax.base.errors import InputError
from simplenn_jax.base.mapped import is_mapped
from simplenn_jax.base.trees import PyTree, dtype_of
from simplenn_jax.objective.examples import Scaling, distribute
from simplenn_jax.objective.execution import execution_for, replicate
from simplenn_jax.objective.objective import Objective, model_of
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.peak import Workload
from simplenn_jax.training.plan import choose
from simplenn_jax.training.settings import Settings

Arrays = tuple[np.ndarray, np.ndarray]


def build_loop(
    settings: Settings,
    objective: Objective,
    shapes: PyTree,
    start: Callable[[], tuple[PyTree, Array]],
    training: Arrays,
    validation: Arrays | None = None,
    scaling: Scaling | None = None,
    tested: int = 0,
    twin: int = 0,
) -> Loop:
    """Plan within the memory budget, or refuse; then place the checked arrays on the devices.

    `start` gives the first weights, of these `shapes`, and the key. It runs only once they are known
    to fit. `tested` counts the test instances that the caller holds meanwhile, and `twin` those that
    it may train a second loop on.
    """
    if jax.default_backend() == "tpu" and dtype_of(shapes) == np.float64:
        raise InputError("a TPU has no float64; leave out --float64, or set JAX_PLATFORMS=cpu")
    make_room()
    model, x = model_of(objective), training[0]
    work = Workload(
        len(x), x.shape[1:], x.dtype, len(validation[0]) if validation else 0, tested, is_mapped(x), twin
    )
    plan = choose(settings, model, shapes, work)
    settings = plan.settings
    backend = current_backend()._replace(fast_math=settings.fast_math, low_memory=settings.low_memory)
    execution = execution_for(model, settings.chunk, settings.devices, backend)
    data = distribute(execution, *training, scaling, settings.stream)
    held_out = validation and distribute(execution, *validation, scaling, settings.stream)
    objective = dataclasses.replace(objective, anchor=replicate(execution.mesh, objective.anchor))
    return Loop(plan, objective, *start(), data, held_out)
