"""Leaving large arrays out of a file, where they are zeros, or stand in it already or in a file beside it."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
_LEAST_BYTES = 2**12


def _mark(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.flat[:64].tobytes()


def without_repeats(arrays: Mapping[str, Any], known: Mapping[str, Any]) -> tuple[Arrays, dict[str, Any]]:
    """The arrays to store; and for each other one, the name of its equal, or else its shape and type."""
    kept, repeats, alike = {}, {}, collections.defaultdict(dict)
    for name, array in known.items():
        alike[_mark(np.asarray(array))][name] = np.asarray(array)
    for name, array in ((name, np.asarray(array)) for name, array in arrays.items()):
        if array.nbytes < _LEAST_BYTES:
            kept[name] = array
            continue
        content, others = array.tobytes(), alike[_mark(array)]
        if array.dtype.kind == "f" and content == bytes(len(content)):
            repeats[name] = [array.shape, array.dtype.name]
        elif equal := next((other for other in others if others[other].tobytes() == content), None):
            repeats[name] = equal
        else:
            kept[name] = others[name] = array
    return kept, repeats


def with_repeats(arrays: Arrays, repeats: Mapping[str, Any], known: Mapping[str, Any]) -> Arrays:
    sources = arrays | dict(known)
    return arrays | {
        name: np.asarray(sources[source]) if isinstance(source, str) else np.zeros(*source)
        for name, source in repeats.items()
    }
