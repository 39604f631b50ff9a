"""What was understood of a data set."""

import math
import os
from typing import Any

import numpy as np

from simplenn_jax.base.written import Kind
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.data.preprocessing import default_scale, value_range
from simplenn_jax.store.figures import literal, new_figure, save_figure

_SHEET_CLASSES, _SHEET_COLUMNS = 20, 10


def describe_dataset(data: Dataset) -> dict[str, Any]:
    classes, counts = np.unique([] if data.labels is None else data.labels, return_counts=True)
    return {
        "count": len(data),
        "shape": list(data.dim),
        "dtype": str(data.images.dtype),
        "range": [data.images.dtype.type(end).item() for end in value_range(data.images)],
        "scale": default_scale(data.images),
        "classes": [{"label": c, "count": n} for c, n in zip(classes.tolist(), counts.tolist(), strict=True)],
        "val_count": len(data.val or ()),
        "test_count": len(data.test or ()),
    }


def draw_sheet(data: Dataset, path: str | os.PathLike[str]) -> None:
    """A row of samples for each of the first classes, as the network will see them."""
    if data.labels is None:
        rows = {"": np.arange(min(len(data), _SHEET_COLUMNS))}
    else:
        classes = np.unique(data.labels)[:_SHEET_CLASSES].tolist()
        rows = {str(c)[:24]: np.flatnonzero(data.labels == c)[:_SHEET_COLUMNS] for c in classes}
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
    panels[0, 0].set_yticks((np.arange(len(rows)) + 0.5) * height, list(map(literal, rows)))
    panels[0, 0].set_xticks([])
    save_figure(figure, path, Kind.SHEET)
