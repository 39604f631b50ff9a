"""Tests run in float64 on three CPU devices, or on the GPUs if there are any. Implicit promotion raises."""

import gc
import os
import tempfile

import simplenn_jax as snn

# One cache for the workers and their subprocesses, and never the user's own.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="simplenn-tests-")
    os.environ["SIMPLENN_CACHE"] = os.environ.get("SIMPLENN_TEST_CACHE", _cache.name)
# Tiny programs spend their time in LLVM, not in running, and the workers leave no core for its threads.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)
gc.set_threshold(50_000, 20, 100)  # JAX's caches make every full collection slow.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share a GPU.
snn.configure(devices=3, float64=True)

import hypothesis  # noqa: E402
import jax  # noqa: E402
import pytest  # noqa: E402

from simplenn_jax.base.compiling import make_room  # noqa: E402

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def room_to_compile():
    """Sooner than the product would, so that no test loses its programs halfway."""
    make_room(0.35)


@pytest.fixture
def float32():
    """JAX as users have it."""
    with jax.enable_x64(False):
        yield


@pytest.fixture
def as_users_have_it():
    """Users' models and their libraries promote implicitly."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path, float32):
    """Runs the command line in this process, in an empty folder; gives (status, stdout, stderr)."""
    import warnings

    from simplenn_jax.cli import app, session

    monkeypatch.setattr(session, "configure", lambda *args, **kwargs: None)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with warnings.catch_warnings():
            warnings.simplefilter("always", snn.InputWarning)
            return app.run([str(argument) for argument in arguments]), *capsys.readouterr()

    return run
