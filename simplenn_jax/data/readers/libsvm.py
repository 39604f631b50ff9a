"""LIBSVM text: a line per instance, `label index:value ...`, where omitted values are zero."""

import array
import re
from pathlib import Path

import numpy as np
import scipy.sparse

from simplenn_jax.base.errors import InputError
from simplenn_jax.data.limits import MAX_IMAGE_VALUES, check_room
from simplenn_jax.data.readers.raw import Choices, Raw, text_lines
from simplenn_jax.data.readers.targets import from_text

_PAIRS = re.compile(r"(?:[0-9]++:[^\s:]++\s*+)*+")


def _parse(line: str) -> tuple[str | None, np.ndarray, np.ndarray]:
    first, *rest = line.split(None, 1)
    label, pairs = (None, line) if ":" in first else (first, "".join(rest))
    if not _PAIRS.fullmatch(pairs) or (label and re.search("[,;]", label)):
        raise ValueError("it is not `label index:value ...`")
    numbers = np.array(pairs.replace(":", " ").split(), np.float64)
    indices, values = numbers[::2], numbers[1::2]
    if len(indices) and indices.max() > MAX_IMAGE_VALUES:
        raise ValueError(f"an index is above the limit of {MAX_IMAGE_VALUES}")
    if (np.diff(indices) <= 0).any() and len(np.unique(indices)) < len(indices):
        raise ValueError("an index is repeated")
    with np.errstate(over="ignore"):  # Infinite pixels are refused later, by instance.
        return label, indices.astype(np.int32), values.astype(np.float32)


def read(path: Path, choices: Choices) -> Raw:
    labels, ends, indices, values = [], [0], array.array("i"), array.array("f")
    for number, text in enumerate(text_lines(path), 1):
        if not (line := text.partition("#")[0].strip()):
            continue
        try:
            label, where, what = _parse(line)
            if label is None and (choices.labelled or labels):
                raise ValueError("it has no label")
        except ValueError as error:
            raise InputError(f"line {number} is not LIBSVM text ({error}): {line[:40]!r}") from None
        labels += [] if label is None else [label.removeprefix("+")]
        indices.frombytes(where.tobytes())
        values.frombytes(what.tobytes())
        ends.append(len(values))
        if len(values) >> 22 != ends[-2] >> 22:
            check_room([len(values)], 8)
    if not values:
        raise InputError("it has no index:value pairs")
    columns = np.frombuffer(indices, np.int32)
    base = min(int(columns.min()), 1) if choices.index_base is None else choices.index_base
    if columns.min() < base:
        raise InputError("it has an index 0, but indices are taken to start at 1; give --index_base 0")
    columns -= base
    shape = len(ends) - 1, int(columns.max()) + 1
    rows = scipy.sparse.csr_array((np.frombuffer(values, np.float32), columns, ends), shape)
    return Raw(rows, from_text(labels) if labels else None, index_base=base)
