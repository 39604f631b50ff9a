"""Keeping the processes of one job in step. With one process, each function is trivial."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from jax.experimental import multihost_utils

from simplenn_jax.base.errors import InputError
from simplenn_jax.solvers.status import Status


def is_leader() -> bool:
    return jax.process_index() == 0


def largest(*values: int) -> list[int]:
    """Each value's maximum over the processes."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


def _leaders_bytes(content: bytes) -> bytes:
    if jax.process_count() == 1:
        return content
    (size,) = largest(len(content) if is_leader() else 0)
    mine = np.frombuffer(content, np.uint8) if is_leader() else np.zeros(size, np.uint8)
    return np.asarray(multihost_utils.broadcast_one_to_all(mine), np.uint8).tobytes() if size else b""


def from_leader(decide: Callable[[], Any]) -> Any:
    """Process 0 calls `decide`; every process gets its JSON value, or its refusal."""
    try:
        answer = {"value": decide() if is_leader() else None}
    except InputError as error:
        answer = {"refusal": str(error)}
    answer = json.loads(_leaders_bytes(json.dumps(answer).encode()))
    if "refusal" in answer:
        raise InputError(answer["refusal"])
    return answer["value"]


def agreed_status(status: Status) -> Status:
    """If any process would stop, all do."""
    return list(Status)[largest(list(Status).index(status))[0]]


def on_host(array: jax.Array) -> np.ndarray:
    """The whole of an array that is split over the devices of all processes."""
    return np.asarray(array if array.is_fully_addressable else multihost_utils.process_allgather(array, True))


def leaders_arrays(
    read: Callable[[], tuple[dict[str, np.ndarray], Any]],
) -> tuple[dict[str, np.ndarray], Any]:
    """`from_leader` for a function that gives arrays and a JSON value."""
    arrays: dict[str, np.ndarray] = {}

    def value() -> Any:
        found, rest = read()
        arrays.update(found)
        return rest

    rest = from_leader(value)
    return safetensors.numpy.load(_leaders_bytes(safetensors.numpy.save(arrays))), rest
