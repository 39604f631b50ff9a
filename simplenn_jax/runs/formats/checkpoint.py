"""A loop's whole state as bytes, and back. Arrays are named by their key paths."""

from typing import Any

import jax
import jax.numpy as jnp

from simplenn_jax.base.errors import InputError
from simplenn_jax.base.trees import by_path, replaced
from simplenn_jax.runs.formats.storage import FORMAT_VERSION, pack, unpack
from simplenn_jax.training.loop import Logbook, Loop


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(state: Any) -> Any:
    """An optax state may hold a key, which is stored as its bits."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, state)


def dump(loop: Loop) -> bytes:
    header = {name: value for name, value in vars(loop.logbook).items() if name != "best"}
    arrays = by_path({"state": jax.device_get(_plain(loop.state)), "best": loop.logbook.best})
    return pack("checkpoint", arrays, {"memo": header})


def restore(loop: Loop, content: bytes) -> None:
    arrays, header = unpack("checkpoint", content)
    if (version := header["format_version"]) < FORMAT_VERSION:
        saved = {name.removeprefix("state."): array for name, array in arrays.items()}
        state = loop.solver.upgraded(version, saved, by_path(jax.device_get(loop.first_state())))
        arrays |= {f"state.{name}": array for name, array in state.items()}
    wanted = {"state": jax.eval_shape(_plain, loop.state_shapes()), "best": loop.logbook.best}
    for name, leaf in by_path(wanted).items():
        if name not in arrays or (arrays[name].shape, arrays[name].dtype) != (leaf.shape, leaf.dtype):
            raise InputError(f"it belongs to another run: it lacks {name} of shape {leaf.shape}")
    found = replaced(wanted, arrays)
    loop.restore(found["state"], Logbook(found["best"], **header["memo"]))
    loop.state = jax.tree.map(
        lambda like, leaf: jax.random.wrap_key_data(leaf, dtype=like.dtype) if _is_key(like) else leaf,
        loop.state_shapes(),
        loop.state,
    )
