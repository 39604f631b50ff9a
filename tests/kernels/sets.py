"""The instruction sets of this machine, and numbers that are exact in all of them."""

import numpy as np
import pytest

from simplenn_jax.base.backend import Backend
from simplenn_jax.kernels import compiled

SETS = compiled.INSTRUCTION_SETS[1 : compiled.best_instructions() + 1]
each_set = pytest.mark.parametrize("name", SETS)
needs_kernels = pytest.mark.skipif(
    bool(compiled.why_missing()), reason="the compiled kernels cannot run here"
)


def backend(name):
    return Backend("cpu", bfloat16=name == "avx512bf16", kernels=name)


def whole(*shape):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float32)
