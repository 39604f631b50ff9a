"""A loop's whole state as bytes, and back. Arrays are named by their key paths."""

from typing import Any

import jax
import jax.numpy as jnp

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.trees import by_path, replaced
from simplenn_jax.store import migrations
from simplenn_jax.store.storage import pack, unpack
from simplenn_jax.training.loop import Leader, Logbook, Loop


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(state: Any) -> Any:
    """An optax state may hold a key, which is stored as its bits."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, state)


def dump(loop: Loop) -> bytes:
    logbook, leader = loop.logbook, loop.logbook.leader
    memo = {name: value for name, value in vars(logbook).items() if name != "best"}
    memo["leader"] = leader and leader._replace(params=None)._asdict()
    arrays = {"state": jax.device_get(_plain(loop.state)), "best": logbook.best}
    if leader and leader.iteration != logbook.best_iteration:
        arrays["leader"] = leader.params
    return pack("checkpoint", by_path(arrays), {"memo": memo})


def restore(loop: Loop, content: bytes) -> None:
    def first_state() -> dict[str, Any]:
        return by_path({"state": jax.device_get(loop.first_state())})

    arrays, memo = migrations.checkpoint(*unpack("checkpoint", content), loop.solver.name, first_state)
    leader = memo.pop("leader")
    wanted = {"state": jax.eval_shape(_plain, loop.state_shapes()), "best": loop.logbook.best}
    if leader and leader["iteration"] != memo["best_iteration"]:
        wanted["leader"] = loop.logbook.best
    for name, leaf in by_path(wanted).items():
        if name not in arrays or (arrays[name].shape, arrays[name].dtype) != (leaf.shape, leaf.dtype):
            raise InputError(f"it belongs to another run: it lacks {name} of shape {leaf.shape}")
    found = replaced(wanted, arrays)
    leader = leader and Leader(**leader | {"params": found.get("leader", found["best"])})
    loop.restore(found["state"], Logbook(found["best"], leader=leader, **memo))
    loop.state = jax.tree.map(
        lambda like, leaf: jax.random.wrap_key_data(leaf, dtype=like.dtype) if _is_key(like) else leaf,
        loop.state_shapes(),
        loop.state,
    )
