"""What was understood of a data set."""

import math
import os
from typing import Any

import numpy as np

from simplenn_jax.base.written import Kind
from simplenn_jax.data.dataset import Dataset, required_labels
from simplenn_jax.data.groups import group_numbers
from simplenn_jax.data.kinds import CLASSIFICATION, MULTILABEL
from simplenn_jax.data.preprocessing import default_scale, value_range
from simplenn_jax.store.figures import literal, new_figure, save_figure

_SHEET_CLASSES, _SHEET_COLUMNS = 20, 10


def _has_classes(data: Dataset) -> bool:
    return data.labels is not None and data.task == CLASSIFICATION


def _columns(data: Dataset) -> dict[str, np.ndarray]:
    """Of tags or numbers, by name."""
    columns = required_labels(data).reshape(len(data), -1).T
    return dict(zip(data.label_names or map(str, range(len(columns))), columns, strict=True))


def _outputs(data: Dataset) -> list[dict[str, Any]]:
    if data.task == MULTILABEL:
        return [{"label": name, "count": int(column.sum())} for name, column in _columns(data).items()]
    return [
        {
            "label": name,
            "least": float(column.min()),
            "mean": float(column.mean()),
            "largest": float(column.max()),
        }
        for name, column in _columns(data).items()
    ]


def _rows_of_sheet(data: Dataset) -> dict[str, np.ndarray]:
    """The instances of each class or tag; or for each number, some from its least value to its largest."""
    if data.labels is None:
        return {"": np.arange(len(data))}
    if _has_classes(data):
        return {
            str(c): np.flatnonzero(data.labels == c) for c in np.unique(data.labels)[:_SHEET_CLASSES].tolist()
        }
    columns = list(_columns(data).items())[:_SHEET_CLASSES]
    if data.task == MULTILABEL:
        return {name: np.flatnonzero(column) for name, column in columns}
    ranks = np.unique(np.linspace(0, len(data) - 1, _SHEET_COLUMNS).astype(int))
    return {f"{name[:16]}, rising": np.argsort(column)[ranks] for name, column in columns}


def describe_dataset(data: Dataset) -> dict[str, Any]:
    classes, counts = np.unique(required_labels(data) if _has_classes(data) else [], return_counts=True)
    return {
        "count": len(data),
        "shape": list(data.dim),
        "dtype": str(data.images.dtype),
        "range": [data.images.dtype.type(end).item() for end in value_range(data.images)],
        "scale": default_scale(data.images),
        "classes": [{"label": c, "count": n} for c, n in zip(classes.tolist(), counts.tolist(), strict=True)],
        "task": None if data.labels is None else data.task,
        "outputs": [] if data.labels is None or _has_classes(data) else _outputs(data),
        "groups": None if data.groups is None else len(np.unique(group_numbers(data.groups, len(data)))),
        "val_count": len(data.val or ()),
        "test_count": len(data.test or ()),
    }


def draw_sheet(data: Dataset, path: str | os.PathLike[str]) -> None:
    """A row of samples for each of the first classes, as the network will see them."""
    rows = {name: members[:_SHEET_COLUMNS] for name, members in _rows_of_sheet(data).items()}
    low, high = value_range(data.images)
    step = math.ceil(max(data.dim[:2]) / 128)
    height, width = (-(-size // step) + 2 for size in data.dim[:2])
    sheet = np.ones((len(rows) * height, _SHEET_COLUMNS * width, 3))
    for row, members in enumerate(rows.values()):
        for column, image in enumerate(data.images[members, ::step, ::step, : 3 if data.dim[2] >= 3 else 1]):
            cell = sheet[
                row * height + 1 : (row + 1) * height - 1, column * width + 1 : (column + 1) * width - 1
            ]
            cell[:] = (image.astype(float) - low) / (high - low or 1)
    figure, panels = new_figure(1, 1, width=7.5, height=min(0.3 + 6.5 * sheet.shape[0] / sheet.shape[1], 20))
    panels[0, 0].imshow(sheet, interpolation="nearest")
    panels[0, 0].set_yticks((np.arange(len(rows)) + 0.5) * height, [literal(name[:24]) for name in rows])
    panels[0, 0].set_xticks([])
    save_figure(figure, path, Kind.SHEET)
