"""How fast this machine multiplies. The figure is kept, so that one command keeps choosing one network."""

import contextlib
import functools
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import jax

from simplenn_jax.base.cache import cache_folder
from simplenn_jax.base.machine import processor, usable_cores
from simplenn_jax.kernels.compiled import kernels_for
from simplenn_jax.objective.execution import mesh_of
from simplenn_jax.store.storage import write_atomically
from simplenn_jax.training.hosts import from_leader, is_leader
from simplenn_jax.training.machine_rate import layer_rate

_BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}
_CLEARLY = 1.25


class Speed(NamedTuple):
    """GFLOP/s of one device, in the products of a convolution, while all devices work."""

    float32: float
    bfloat16: float | None  # None unless the hardware multiplies in it.


def has_bfloat16_hardware() -> bool:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return not _BFLOAT16_FLAGS.isdisjoint(processor().flags)
    return device.platform == "tpu" or float(str(getattr(device, "compute_capability", "0"))[:3]) >= 8


def _file() -> Path:
    devices = jax.local_devices()
    machine = processor().name, usable_cores(), devices[0].device_kind, len(devices), jax.__version__
    machine += (kernels_for("auto"),)
    return cache_folder() / f"speed-{hashlib.sha256(repr(machine).encode()).hexdigest()[:16]}.json"


def _measured() -> Speed:
    mesh = mesh_of(tuple(jax.local_devices()))
    return Speed(layer_rate(mesh, False), layer_rate(mesh, True) if has_bfloat16_hardware() else None)


def _kept(speed: Speed) -> Speed:
    with contextlib.suppress(OSError):  # Without a cache it is measured each time.
        cache_folder().mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(_file(), json.dumps(speed).encode())
    return speed


def _remembered() -> Speed:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Speed(*json.loads(_file().read_bytes()))
    return _kept(_measured())


def machine_speed() -> Speed:
    return Speed(*from_leader(_remembered))


@functools.cache  # Once in a process is enough.
def correct_speed() -> None:
    """Measure again. Load can only slow a machine, so a clearly higher rate replaces the one that is kept."""
    if is_leader():
        pairs = zip(_remembered(), _measured(), strict=True)
        _kept(Speed._make(new if old and new and new > _CLEARLY * old else old for old, new in pairs))
