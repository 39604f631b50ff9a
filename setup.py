"""The compiled kernels. Everything else is in pyproject.toml."""

import importlib.util
import platform
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("simplenn_jax/kernels/native")


def kernels() -> Extension:
    """A plain library, which Python loads by ctypes. Without a compiler, the package installs without it."""
    jaxlib = Path(importlib.util.find_spec("jaxlib").origin).parent
    return Extension(
        "simplenn_jax.kernels._native",
        sorted(map(str, NATIVE.glob("*.cc"))),
        depends=sorted(map(str, NATIVE.glob("*.h"))),
        extra_compile_args=["-std=c++20", "-O2", "-g0", "-Wno-psabi", "-isystem", str(jaxlib / "include")],
        py_limited_api=True,
        optional=True,
    )


setup(
    ext_modules=[kernels()] if (platform.system(), platform.machine()) == ("Linux", "x86_64") else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
