"""The outputs of a trained network's first layers."""

import time

import numpy as np

from simplenn_jax.base.mapped import collected, gathered
from simplenn_jax.data.dataset import sha256_of
from simplenn_jax.models.network.freezing import back, front
from simplenn_jax.trained.model import Model, outputs_in_blocks
from simplenn_jax.training.settings import Settings


class Features:
    """It keeps those of a sample, which `auto`'s choice, the head's fit and the run may all ask for."""

    def __init__(self) -> None:
        self.seconds = 0.0  # Of computing, without compiling.
        self.wall_seconds = 0.0
        self._kept: dict[tuple[int, str], np.ndarray] = {}

    def of(
        self, model: Model, settings: Settings, depth: int, images: np.ndarray, rows: np.ndarray | None = None
    ) -> np.ndarray:
        """For all `images`, or for the sample at `rows`."""
        images = images if rows is None or len(rows) == len(images) else gathered(images, rows)
        small = rows is not None or any(len(kept) == len(images) for kept in self._kept.values())
        key = depth, sha256_of(images).hexdigest() if small else ""
        if key in self._kept:
            return self._kept[key]
        began, compiling = time.perf_counter(), []
        net, params = front(model.net, model.params, depth)
        parts = outputs_in_blocks(
            net, params, images, model.preprocessing, bfloat16=settings.bfloat16, compiling=compiling
        )
        found = collected((len(images), *back(model.net, depth).input_shape), settings.dtype, parts)
        self.seconds += time.perf_counter() - began - sum(compiling)
        self.wall_seconds += time.perf_counter() - began
        if rows is not None:
            self._kept[key] = found
        return found
