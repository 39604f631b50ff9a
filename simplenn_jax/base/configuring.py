"""Settings of the process that must be made before JAX starts."""

import os
import re

import threadpoolctl

from simplenn_jax.base import emitters
from simplenn_jax.base.cache import private_folder
from simplenn_jax.base.errors import InputError, check_int
from simplenn_jax.base.machine import usable_cores
from simplenn_jax.base.programs import tidy_programs

_HEARTBEAT_SECONDS = 20


def configure(
    devices: int | None = None,
    *,
    float64: bool = False,
    cache: bool = True,
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
) -> None:
    """Set JAX up as the command line does. Call it before any computation.

    Args:
        devices: CPU devices in this process. By default one per core, which is the fastest.
        float64: Allow float64 arrays.
        cache: Keep compiled programs on disk.
        coordinator: "host:port" of process 0, to join a job of several hosts; or "auto" under
            Slurm, Open MPI or a TPU pod.
        processes: The number of processes in that job.
        process_id: This one's number, from 0.
    """
    if devices is not None:
        check_int("devices", devices, most=1024)
    flags = [*emitters.process_flags(), "--xla_gpu_deterministic_ops=true"]
    if coordinator is not None:
        # Shared autotuning waits for every process to compile the same program, and some compile alone.
        flags.append("--xla_gpu_shard_autotuning=false")
    # XLA aborts when one CPU device waits 40 s for another, which a long pass on a busy machine reaches.
    flags.append("--xla_cpu_collective_call_terminate_timeout_seconds=86400")
    given = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = " ".join([*(f for f in flags if f.split("=")[0] not in given), given])
    # Each device calls LAPACK at once, and OpenBLAS's own threads would fight them for the cores.
    # The variable reaches the libraries that load later, and the call those that have loaded already.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    threadpoolctl.threadpool_limits(1, "blas")
    # JAX would take three quarters of a GPU at once, whatever --memory says.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    import jax

    # A second call without a count keeps the first one's, as when a command imports a user's script.
    earlier = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", devices or (earlier if earlier > 0 else usable_cores()))
    except RuntimeError as error:
        raise InputError("JAX has already started; call configure() before any computation") from error
    if float64:
        jax.config.update("jax_enable_x64", True)
    if cache and not jax.config.values["jax_compilation_cache_dir"]:
        tidy_programs(folder := private_folder("xla"))
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    # The key of XLA's autotuning cache ignores determinism, so a run could get the kernels of --fast_math.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if coordinator is not None:
        _join(coordinator, processes, process_id)


def _bind_address(coordinator: str) -> str | None:
    """An address is listened on alone. For a name it is None, which JAX takes as all interfaces.

    A host's own name will not do, because Debian maps it to a loopback address.
    """
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdecimal():
        raise InputError(f"the coordinator must be HOST:PORT or auto, not {coordinator!r}")
    is_address = host == "localhost" or re.fullmatch(r"[\d.]+|\[.*\]", host)
    return os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or (coordinator if is_address else None)


def _join(coordinator: str, processes: int | None, process_id: int | None) -> None:
    import jax

    if coordinator == "auto":
        jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_SECONDS)
        return
    check_int("processes", processes)
    check_int("process_id", process_id, least=0, most=(processes or 1) - 1)
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=_bind_address(coordinator),
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )
