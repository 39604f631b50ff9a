"""simplenn train"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from simplenn_jax.base.errors import InputError, naming
from simplenn_jax.cli.options import Data, Json, flags_of, hidden, ignored, one_of, with_flags
from simplenn_jax.cli.output import percent, say, say_json, tell
from simplenn_jax.cli.session import configure_for, exit_if_failed, recorded_devices


def _report(result: dict[str, Any], unit: str, out: Path) -> None:
    from simplenn_jax.solvers.status import Status

    say(f"status: {result['status']} ({Status(result['status']).message})")
    if result["f"] is not None:
        say(f"f: {result['f']:g} after {result['iterations']} {unit}s and {result['seconds']:.1f} s")
    if result["best_iteration"] not in (None, result["iterations"]):
        say(
            f"the model and its f are those of {unit} {result['best_iteration']}, the best on validation data"
        )
    for part in ("val", "test"):
        if result[f"{part}_accuracy"] is not None:
            say(f"{part} accuracy: {percent(result[f'{part}_accuracy'])}")
        if result[f"{part}_balanced_accuracy"] is not None:
            say(f"{part} balanced accuracy: {percent(result[f'{part}_balanced_accuracy'])}")
    say(f"run folder: {out}")


def training_command(about: str, choosing: bool) -> Callable[..., None]:
    """`train`; or if `choosing`, `auto`, which has the same flags."""

    @with_flags()
    def command(
        data: Data = None,
        out: Annotated[
            Path | None, typer.Option(help="The run folder. Default: a new one under runs/.")
        ] = None,
        resume: Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint in --out.")] = False,
        profile: Annotated[bool, typer.Option("--profile", help="Also measure where the time goes.")] = False,
        tensorboard: Annotated[
            bool, typer.Option("--tensorboard", help="Also write TensorBoard scalars.")
        ] = False,
        as_json: Json = False,
        coordinator: Annotated[
            str | None, typer.Option(help="Several hosts: process 0's HOST:PORT, or auto.")
        ] = None,
        processes: Annotated[int | None, typer.Option(help="Several hosts: the number of processes.")] = None,
        process_id: Annotated[
            int | None, typer.Option("--process_id", help="Several hosts: this one's, from 0.")
        ] = None,
        model_file: Annotated[Path | None, typer.Option("--model", help="Also save the model here.")] = None,
        train_set: Annotated[str | None, hidden("--train_set")] = None,
        log: Annotated[str | None, hidden("--log")] = None,
        screen_log_only: Annotated[bool, hidden("--screen_log_only")] = False,
        **given: Any,
    ) -> None:
        flags = flags_of(given, one_of("DATA", data, train_set))
        ignored("--log", log, "the log goes to standard error, and its figures to metrics.jsonl")
        ignored("--screen_log_only", screen_log_only, "the log is always shown")
        if coordinator is None and (processes, process_id) != (None, None):
            raise InputError("--processes and --process_id need --coordinator HOST:PORT")
        devices = flags.get("devices") or (recorded_devices(out) if resume and not coordinator else None)
        configure_for(devices, coordinator, processes, process_id)

        from simplenn_jax.cli.progress import ProgressBar
        from simplenn_jax.compat.log import Log
        from simplenn_jax.data.load import SAMPLE
        from simplenn_jax.reports.profile import Profiler
        from simplenn_jax.runs.auto import AutoRun, auto_job
        from simplenn_jax.runs.job import job_from_flags, recorded_job
        from simplenn_jax.runs.kept_run import recorded_config
        from simplenn_jax.runs.run import Run
        from simplenn_jax.store.files import CONFIG, fresh_name
        from simplenn_jax.store.tensorboard import TensorBoard
        from simplenn_jax.training.hosts import is_leader

        recorded, out = recorded_config(out, resume), out or fresh_name()
        if recorded:
            run = Run(recorded_job(out, recorded, flags), recorded)
        elif choosing:
            job = auto_job(flags)
            run = AutoRun(job, {"data": SAMPLE} | flags, tell if is_leader() else lambda line: None)
            del job  # The loop has its own copy of the images.
        else:
            run = Run(job_from_flags(flags))
        if model_file is not None:
            with naming(model_file):
                model_file.parent.mkdir(parents=True, exist_ok=True)
        profiler = Profiler(run.loop) if profile else None
        observers = [Log(tell), *([TensorBoard(out)] if tensorboard else [])] if is_leader() else []
        try:
            with ProgressBar() as bar:
                model = run.execute(out, resume, [*observers, *([profiler] if profiler else []), bar])
        except KeyboardInterrupt:
            if (out / CONFIG).exists():
                tell(f"the run is saved; go on with: simplenn train --out {out} --resume")
            raise
        measured = profiler and profiler.profile()
        if is_leader():
            if model_file is not None:
                model.save(model_file)
            if measured:
                from simplenn_jax.cli.profile import show_profile

                show_profile(measured, out, quiet=as_json)
            say_json(model.result | {"folder": str(out)}) if as_json else _report(
                model.result, run.loop.solver.unit, out
            )
        exit_if_failed(model.result)

    command.__doc__ = about
    return command


train = training_command("Train a network, and write a run folder.", choosing=False)
