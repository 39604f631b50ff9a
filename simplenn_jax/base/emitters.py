"""Choosing the older of XLA's two code generators for fused CPU loops. Nothing here imports JAX.

The newer one makes an MLIR context for each loop that waits to be compiled, which doubles a small
run's peak memory. In jaxlib 0.10 its elementwise loops are also 3 to 6 times slower.
"""

import importlib.metadata
import os

_OLDER = "xla_cpu_disable_new_fusion_emitters"


def compiler_options() -> dict[str, bool]:
    """The choice for one program. From jaxlib 0.11 there is no such option."""
    has_option = importlib.metadata.version("jaxlib").startswith("0.10.")
    return {"xla_cpu_use_fusion_emitters": False} if has_option else {}


def process_flags() -> list[str]:
    """The choice for XLA_FLAGS. XLA ignores an extra option that it does not know."""
    flags = [f"--{name}={str(value).lower()}" for name, value in compiler_options().items()]
    return flags or [f"--xla_backend_extra_options={_OLDER}"]


def newer_in_use() -> bool:
    return not compiler_options() and _OLDER not in os.environ.get("XLA_FLAGS", "")
