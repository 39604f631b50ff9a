"""A network's outputs for any number of raw images, a block at a time."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from simplenn_jax.base.compiling import call, make_room
from simplenn_jax.base.trees import PyTree, dtype_of
from simplenn_jax.data.preprocessing import Preprocessing
from simplenn_jax.models.network.network import Network
from simplenn_jax.objective.chunks import Chunk, over_chunks
from simplenn_jax.objective.examples import Examples, Scaling
from simplenn_jax.objective.execution import execution_for, replicate
from simplenn_jax.objective.objective import Objective, preparation
from simplenn_jax.objective.rows import by_blocks
from simplenn_jax.objective.values import predicted


def scaling_of(preprocessing: Preprocessing | None, dtype: Any) -> Scaling | None:
    return preprocessing and Scaling(np.asarray(preprocessing.scale, dtype), preprocessing.mean.astype(dtype))


def _prepared(objective: Objective, params: PyTree) -> PyTree:
    return preparation(objective)(params)


def _outputs(objective: Objective, prepared: PyTree, data: Examples) -> Array:
    def work(prepared: PyTree, chunk: Chunk) -> tuple[None, Array]:
        return None, predicted(objective, prepared, chunk.x)

    return over_chunks(objective, work, prepared, data)[1]


def outputs_in_blocks(
    net: Network,
    params: PyTree,
    images: np.ndarray,
    preprocessing: Preprocessing | None,
    chunk: int | None = None,
    **options: Any,
) -> Iterator[np.ndarray]:
    """Before any softmax, on this process's devices. `options` are those of `Objective`."""
    make_room()
    objective, dtype = Objective(net, **options), dtype_of(params)
    execution = execution_for(net, chunk, tuple(jax.local_devices()))
    bar = tqdm(
        desc="running the network", total=len(images), unit=" images", disable=None, delay=3, leave=False
    )
    with bar, jax.enable_x64(dtype == np.float64):
        prepared = call(_prepared, objective, replicate(execution.mesh, params))
        scaling = scaling_of(preprocessing, dtype)
        for z in by_blocks(
            lambda data: call(_outputs, objective, prepared, data), execution, images, scaling
        ):
            bar.update(len(z))
            yield z
