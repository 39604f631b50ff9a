"""Starting JAX for a command, and ending a command that trained."""

from pathlib import Path
from typing import Any

import typer

from simplenn_jax.base.configuring import configure
from simplenn_jax.base.errors import InputError
from simplenn_jax.base.machine import usable_cores
from simplenn_jax.cli.output import tell


def recorded_devices(run: Path | None) -> int | None:
    from simplenn_jax.store.files import CONFIG, TRIAL, read_if_there

    config = run and read_if_there(run, CONFIG)
    trial = run and read_if_there(run, TRIAL)
    return trial["device_count"] if trial else config["settings"]["devices"] if config else None


def configure_for(
    devices: int | None,
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
) -> None:
    """`devices` counts those of all processes."""
    if devices and processes:
        if devices % processes:
            raise InputError(
                f"--devices {devices} counts all processes' devices, so {processes} must divide it"
            )
        devices //= processes
    elif devices and devices > 0 and not coordinator:
        # Prediction may use every core, even where training must not.
        devices = max(devices, usable_cores())
    configure(devices, coordinator=coordinator, processes=processes, process_id=process_id)


def exit_if_failed(result: dict[str, Any]) -> None:
    from simplenn_jax.solvers.status import Status

    if (status := Status(result["status"])).failed:
        tell(f"error: {status.message}")
        raise typer.Exit(1)
