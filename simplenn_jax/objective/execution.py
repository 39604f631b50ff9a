"""How a sum over the data is run. None of it changes f, beyond rounding."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from simplenn_jax.base.errors import InputError
from simplenn_jax.models.protocol import Predictor

AXIS = "data"
SHARED, SPLIT = PartitionSpec(), PartitionSpec(AXIS)


class Execution(NamedTuple):
    mesh: Mesh  # The devices that share the data.
    chunk: int  # The instances that a device works on at once.
    low_memory: bool  # On CPU, slower matrix products that leave no backlog.


def execution_for(
    model: Predictor, chunk: int | None = None, devices: Any = None, low_memory: bool = False
) -> Execution:
    """`devices` is a count or a tuple. By default it takes them all, and the model's own chunk size."""
    if not isinstance(devices, tuple):
        if (devices or 0) > jax.device_count():
            raise InputError(
                f"{devices} devices were asked for, but JAX has {jax.device_count()}; "
                f"on CPU, call configure(devices={devices}) first"
            )
        devices = jax.devices()[:devices]
    chunk = chunk or model.chunk_size(jax.default_backend() == "cpu")
    return Execution(Mesh(np.array(devices), (AXIS,)), chunk, low_memory)


def replicate(mesh: Mesh, tree: Any) -> Any:
    """A copy of `tree` on each device. Every process must hold the same values."""

    def one(leaf: Any) -> Array:
        value = np.asarray(leaf)
        return jax.make_array_from_callback(value.shape, NamedSharding(mesh, SHARED), lambda _: value)

    return jax.tree.map(one, tree)
