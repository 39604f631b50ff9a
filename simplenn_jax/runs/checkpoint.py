"""A loop's whole state as bytes, and back."""

from typing import Any

import jax

from simplenn_jax.errors import InputError
from simplenn_jax.objective.examples import replicate
from simplenn_jax.runs.loop import Loop, Memo
from simplenn_jax.runs.storage import pack, unpack


def _named(state: Any, best: Any) -> dict[str, Any]:
    paths, _ = jax.tree.flatten_with_path({"state": state, "best": best})
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in paths}


def dump(loop: Loop) -> bytes:
    header = {name: value for name, value in vars(loop.memo).items() if name != "best"}
    return pack("checkpoint", _named(jax.device_get(loop.state), loop.memo.best), {"memo": header})


def restore(loop: Loop, content: bytes) -> None:
    arrays, header = unpack("checkpoint", content)
    shapes = loop.state_shapes()
    wanted = _named(shapes, loop.memo.best)
    for name, leaf in wanted.items():
        if name not in arrays or (arrays[name].shape, arrays[name].dtype) != (leaf.shape, leaf.dtype):
            raise InputError(f"it belongs to another run: it lacks {name} of shape {leaf.shape}")
    tree = jax.tree.structure({"state": shapes, "best": loop.memo.best})
    saved = tree.unflatten([arrays[name] for name in wanted])
    loop.state, loop.memo = replicate(loop.mesh, saved["state"]), Memo(saved["best"], **header["memo"])
