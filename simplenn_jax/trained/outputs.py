"""A network's outputs for any number of raw images, a block at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from simplenn_jax.base.compiling import call, executable, make_room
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


def _one_output(objective: Objective, prepared: PyTree, scaling: Scaling | None, x: Array) -> Array:
    return predicted(objective, prepared, x if scaling is None else x / scaling.scale - scaling.mean[None])


def for_single_images(
    net: Network, params: PyTree, preprocessing: Preprocessing | None, mirror: bool
) -> Callable[[np.ndarray], np.ndarray]:
    """The outputs for an array of one image. It keeps the weights ready on one device, and pads nothing."""
    make_room()
    objective, dtype = Objective(net, mirror=mirror), dtype_of(params)
    for leaf in jax.tree.leaves(params):
        if isinstance(leaf, np.ndarray):  # A change in place would go unnoticed.
            leaf.flags.writeable = False
    with jax.enable_x64(dtype == np.float64):
        fixed = objective, call(_prepared, objective, params), scaling_of(preprocessing, dtype)
        fixed = jax.device_put(fixed)
        program = executable(_one_output, *fixed, np.zeros((1, *net.input_shape), dtype))

    def outputs(image: np.ndarray) -> np.ndarray:
        with jax.enable_x64(dtype == np.float64):
            return np.asarray(program(*fixed, image.astype(dtype)))

    return outputs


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
