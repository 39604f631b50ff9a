"""A result for each instance of arrays of any length, computed a block at a time."""

from collections.abc import Callable, Iterator

import numpy as np
from jax import Array

from simplenn_jax.base.mapped import gathered
from simplenn_jax.objective.examples import Examples, Scaling, distribute
from simplenn_jax.objective.execution import Execution

# A block has at most this many chunks per device, and about this many values.
_MOST_CHUNKS, _VALUES = 16, 2**20


def by_blocks(
    function: Callable[[Examples], Array],
    execution: Execution,
    x: np.ndarray,
    scaling: Scaling | None,
) -> Iterator[np.ndarray]:
    """`function` gives what `over_chunks` kept. All blocks have one size, so that it compiles once."""
    unit = execution.mesh.size * execution.chunk
    block = unit * (min(max(_VALUES // (unit * x[0].size), 1), _MOST_CHUNKS) if len(x) > 4 * unit else 1)
    for start in range(0, len(x), block):
        rows = np.arange(start, start + block).clip(max=len(x) - 1)
        kept = np.asarray(
            function(distribute(execution, gathered(x, rows), np.zeros(block, np.int32), scaling))
        )
        yield kept.reshape(block, *kept.shape[2:])[: len(x) - start]
