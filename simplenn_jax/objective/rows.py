"""A result for each instance of arrays of any length, computed a block at a time."""

from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax import Array

from simplenn_jax.base.instances import instance_of, length
from simplenn_jax.base.mapped import gathered
from simplenn_jax.base.trees import PyTree, count
from simplenn_jax.objective.examples import Examples, Scaling, distribute
from simplenn_jax.objective.execution import Execution

# A block has at most this many chunks per device, and about this many values.
_MOST_CHUNKS, _VALUES = 16, 2**20


def by_blocks(
    function: Callable[[Examples], Array],
    execution: Execution,
    x: PyTree,
    scaling: Scaling | None,
) -> Iterator[np.ndarray]:
    """`function` gives what `over_chunks` kept. All blocks have one size, so that it compiles once."""
    unit, total = execution.mesh.size * execution.chunk, length(x)
    chunks = min(max(_VALUES // (unit * count(instance_of(x))), 1), _MOST_CHUNKS)
    block = unit * (chunks if total > 4 * unit else 1)
    for start in range(0, total, block):
        rows = np.arange(start, start + block).clip(max=total - 1)
        part = jax.tree.map(lambda array, rows=rows: gathered(array, rows), x)
        kept = np.asarray(function(distribute(execution, part, None, scaling=scaling)))
        yield kept.reshape(block, *kept.shape[2:])[: total - start]
