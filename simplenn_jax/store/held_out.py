"""The predictions behind a run's estimate: as a table for people, and as scores for `inspect`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simplenn_jax.base.errors import naming
from simplenn_jax.base.mapped import blocks
from simplenn_jax.store import files
from simplenn_jax.store.csv_text import write_csv
from simplenn_jax.store.storage import pack, unpack, write_atomically
from simplenn_jax.tasks.calibration import Calibration
from simplenn_jax.tasks.task import Task

_KIND = "set of held-out scores"


class HeldOut(NamedTuple):
    z: np.ndarray
    targets: np.ndarray
    rows: np.ndarray  # In the validation data, if the run has any, and else in the training data.
    method: str


def write_held_out(
    folder: Path, held: HeldOut, names: np.ndarray, task: Task, calibration: Calibration | None
) -> None:
    """`names` are of all the instances of that data."""

    def rows() -> Iterator[list[Any]]:
        for part in blocks(held.z):
            cells = task.cells(held.z[part].astype(float), calibration)
            truths = task.true_cells(held.targets[part])
            for name, truth, own in zip(names[held.rows[part]].tolist(), truths, cells, strict=True):
                yield [name, *truth, *own]

    predicted = ["predicted" if name == "label" else name for name in task.columns()]
    true = [name.replace("predicted", "true", 1) for name in predicted if name.startswith("predicted")]
    write_csv(
        folder / files.HELD_OUT,
        ["file" if names.dtype.kind == "U" else "instance", *true, *predicted],
        rows(),
    )
    arrays = {"z": held.z, "targets": held.targets, "rows": held.rows}
    write_atomically(folder / files.HELD_OUT_SCORES, pack(_KIND, arrays, {"method": held.method}))


def read_held_out(folder: Path) -> HeldOut | None:
    if not (file := folder / files.HELD_OUT_SCORES).exists():
        return None
    with naming(file):
        arrays, header = unpack(_KIND, file)
    return HeldOut(**arrays, method=header["method"])
