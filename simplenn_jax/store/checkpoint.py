"""A run's snapshot as bytes, and back. Arrays are named by their key paths."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.trees import PyTree, by_path, replaced
from simplenn_jax.store import migrations
from simplenn_jax.store.repeats import with_repeats, without_repeats
from simplenn_jax.store.storage import pack, unpack
from simplenn_jax.training.hosts import leaders_arrays
from simplenn_jax.training.logbook import Leader, Logbook, Snapshot
from simplenn_jax.training.loop import Loop


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(state: Any) -> Any:
    """An optax state may hold a key, which is stored as its bits."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, state)


def dump(now: Snapshot, initial: PyTree = None) -> bytes:
    """It leaves out what equals the `initial` weights, which the run folder holds already."""
    logbook, leader = now.logbook, now.logbook.leader
    memo = logbook._replace(best=None)._asdict() | {
        "leader": leader and leader._replace(params=None)._asdict()
    }
    arrays = {"state": jax.device_get(_plain(now.state)), "best": logbook.best}
    if leader and leader.iteration != logbook.best_iteration:
        arrays["leader"] = leader.params
    kept, repeats = without_repeats(by_path(arrays), by_path({"initial": initial}))
    return pack("checkpoint", kept, {"memo": memo} | ({"repeats": repeats} if repeats else {}))


def restored(loop: Loop, file: Path, initial: PyTree = None) -> Snapshot:
    """Process 0 reads the file, and every process gets the snapshot."""

    def first_state() -> dict[str, Any]:
        return by_path({"state": jax.device_get(loop.begun().state)})

    arrays, header = leaders_arrays(lambda: unpack("checkpoint", file))
    arrays = with_repeats(arrays, header.get("repeats", {}), by_path({"initial": initial}))
    arrays, memo = migrations.checkpoint(arrays, header, loop.solver.name, first_state)
    shapes, leader = loop.state_shapes(), memo["leader"]
    wanted = {"state": jax.eval_shape(_plain, shapes), "best": loop.params}
    if leader and leader["iteration"] != memo["best_iteration"]:
        wanted["leader"] = loop.params
    for name, leaf in by_path(wanted).items():
        if name not in arrays or (arrays[name].shape, arrays[name].dtype) != (leaf.shape, leaf.dtype):
            raise InputError(f"it belongs to another run: it lacks {name} of shape {leaf.shape}")
    found = replaced(wanted, arrays)
    state = jax.tree.map(
        lambda like, leaf: jax.random.wrap_key_data(leaf, dtype=like.dtype) if _is_key(like) else leaf,
        shapes,
        loop.replicated(found["state"]),
    )
    leader = leader and Leader(**leader | {"params": found.get("leader", found["best"])})
    held = {"best": found["best"], "leader": leader, "history": tuple(memo["history"])}
    return Snapshot(state, Logbook(**memo | held))
