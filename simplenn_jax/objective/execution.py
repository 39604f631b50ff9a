"""How a sum over the data is run. None of it changes f, beyond rounding."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from simplenn_jax.base.backend import Backend, current_backend, for_cpu
from simplenn_jax.base.errors import InputError
from simplenn_jax.models.protocol import Predictor

AXIS = "data"
SHARED, SPLIT = PartitionSpec(), PartitionSpec(AXIS)


class Execution(NamedTuple):
    mesh: Mesh  # The devices that share the data.
    chunk: int  # The instances that a device works on at once.
    backend: Backend


_own_devices: contextvars.ContextVar[tuple[Any, ...] | None] = contextvars.ContextVar("devices", default=None)


@contextlib.contextmanager
def confined_to(devices: tuple[Any, ...]) -> Iterator[None]:
    """Within it, this thread knows only these devices. A user's function cannot carry them to its `fit`."""
    token = _own_devices.set(devices)
    try:
        yield
    finally:
        _own_devices.reset(token)


def mesh_of(devices: Any = None) -> Mesh:
    """`devices` is a count or a tuple, and by default all."""
    if not isinstance(devices, tuple):
        known = _own_devices.get() or jax.devices()
        if (devices or 0) > len(known):
            raise InputError(
                f"{devices} devices were asked for, but JAX has {len(known)}; "
                f"on CPU, call configure(devices={devices}) first"
            )
        devices = known[:devices]
    return Mesh(np.array(devices), (AXIS,))


def execution_for(
    model: Predictor, chunk: int | None = None, devices: Any = None, backend: Backend | None = None
) -> Execution:
    """The chunk is by default the model's own, and is rounded up to whole groups."""
    chunk = chunk or model.chunk_size(jax.default_backend() == "cpu")
    if devices is None and model.calls_lapack and jax.default_backend() == "cpu":
        devices = 1
    return Execution(mesh_of(devices), chunk + -chunk % model.group, backend or current_backend())


def replicate(mesh: Mesh, tree: Any) -> Any:
    """A copy of `tree` on each device. Every process must hold the same values."""

    def one(leaf: Any) -> Array:
        value = np.asarray(leaf)
        return jax.make_array_from_callback(value.shape, NamedSharding(mesh, SHARED), lambda _: value)

    return jax.tree.map(one, tree)


def shared_out(
    mesh: Mesh, function: Callable[[Array], Any], items: dict[Any, Array], cost: Callable[[Array], int]
) -> dict[Any, Any]:
    """`function` of each item, on every device. CPU devices share the work, by its `cost`.

    An accelerator does it all, because there a branch waits for the host.
    """
    if mesh.size == 1 or not items or not for_cpu():
        return {name: function(item) for name, item in items.items()}
    workers = min(mesh.size, len(items) + 1)  # The last stands for all that have nothing to do.
    load, owners, one = [0] * workers, {}, jax.jit(function)
    for name in sorted(items, key=lambda name: -cost(items[name])):
        owners[name] = load.index(min(load))
        load[owners[name]] += cost(items[name])

    def part(worker: int, items: dict[Any, Array]) -> dict[Any, Any]:
        blank = jax.tree.map(
            jnp.zeros_like, {name: jax.eval_shape(one, item) for name, item in items.items()}
        )
        return blank | {name: one(item) for name, item in items.items() if owners[name] == worker}

    def on_device(items: dict[Any, Array]) -> dict[Any, Any]:
        parts = [functools.partial(part, worker) for worker in range(workers)]
        return lax.psum(lax.switch(lax.axis_index(AXIS), parts, items), AXIS)

    return jax.shard_map(on_device, mesh=mesh, in_specs=SHARED, out_specs=SHARED, check_vma=False)(items)
