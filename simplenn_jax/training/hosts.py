"""Keeping the processes of one job in step. With one process, each function is trivial."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from simplenn_jax.base.errors import InputError


def is_leader() -> bool:
    return jax.process_index() == 0


def largest(*values: int) -> list[int]:
    """Each value's maximum over the processes."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


def leaders_bytes(content: bytes) -> bytes:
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
    answer = json.loads(leaders_bytes(json.dumps(answer).encode()))
    if "refusal" in answer:
        raise InputError(answer["refusal"])
    return answer["value"]
