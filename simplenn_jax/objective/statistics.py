"""A model's running statistics, measured for the weights as they are."""

import dataclasses

import jax
import numpy as np
from jax import Array

from simplenn_jax.base.trees import PyTree, replaced
from simplenn_jax.objective.chunks import Chunk, over_chunks
from simplenn_jax.objective.examples import Examples, evenly
from simplenn_jax.objective.objective import Objective, model_of, preparation


def with_statistics(objective: Objective, params: PyTree, data: Examples, key: Array) -> PyTree:
    """`params` with the mean statistics of the groups in a sample of `data`, without augmentation.

    No solver tracks them. A moving average would lag behind the weights, and not fit averaged ones.
    """
    model = model_of(objective)

    def work(prepared: PyTree, chunk: Chunk) -> tuple[dict[str, Array], None]:
        measured = model.statistics(prepared, chunk.x, chunk.keys)
        return {path: chunk.weighted(rows).sum(0) for path, rows in measured.items()}, None

    with jax.named_scope("statistics"):
        sample = evenly(data, min(max(data.total // 16, 256), 1024))
        plain, noise = dataclasses.replace(objective, augment=None), jax.random.fold_in(key, np.uint32(2**31))
        return replaced(params, over_chunks(plain, work, preparation(plain)(params), sample, noise)[0])
