"""simplenn train"""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from simplenn_jax.base.errors import InputError
from simplenn_jax.cli.options import Data, Json, Overwrite, flags_of, hidden, ignored, one_of, with_flags
from simplenn_jax.cli.output import say, say_json, tell
from simplenn_jax.cli.session import configure_for, exit_if_failed, recorded_devices
from simplenn_jax.config.auto_defaults import AUTO_DEFAULTS


def _report_steps(result: dict[str, Any]) -> None:
    from simplenn_jax.solvers.status import Status

    unit = "iteration" if "iter_max" in result["settings"] else "epoch"
    say(f"status: {result['status']} ({Status(result['status']).message})")
    if result["f"] is not None:
        say(f"f: {result['f']:g} after {result['iterations']} {unit}s and {result['seconds']:.1f} s")
    if result["best_iteration"] not in (None, result["iterations"]):
        say(
            f"the model and its f are those of {unit} {result['best_iteration']}, the best on validation data"
        )


def _report(model: Any, out: Path, is_plain: bool) -> None:
    """A plain ending says nothing of the solver, unless it has failed."""
    from simplenn_jax.solvers.status import Status
    from simplenn_jax.tasks.estimate import in_words

    result, metrics = model.result, model.meaning.metrics
    if is_plain and not Status(result["status"]).failed:
        say(f"the model is ready; training took {result['seconds']:.1f} s")
    else:
        _report_steps(result)
    for part in ("val", "test"):
        for metric in metrics:
            if (value := result[f"{part}_{metric.name}"]) is not None:
                say(f"{part} {metric.title}: {metric.text(value)}")
    if copies := result.get("test_copies"):
        figure = metrics[0].text(result[f"test_{metrics[0].name}_with_copies"])
        say(f"{copies} test images are exact copies of training images, and do not count")
        say(f"test {metrics[0].title} with the copies: {figure}")
    if estimate := result.get("estimate"):
        say(in_words(estimate, metrics[0]))
    say(f"run folder: {out}")


def training_command(about: str, choosing: bool) -> Callable[..., None]:
    """`train`; or if `choosing`, `auto`, which has the same flags."""

    @with_flags(defaults=AUTO_DEFAULTS if choosing else None)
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
        overwrite: Overwrite = False,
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

        from simplenn_jax.cli.profile import show_profile
        from simplenn_jax.cli.progress import ProgressBar
        from simplenn_jax.compat.log import Log
        from simplenn_jax.data.load import SAMPLE
        from simplenn_jax.reports.profile import Profiler
        from simplenn_jax.runs.auto import run_auto
        from simplenn_jax.runs.request import Request
        from simplenn_jax.runs.train import run_train
        from simplenn_jax.store.files import CONFIG, fresh_name
        from simplenn_jax.store.tensorboard import TensorBoard
        from simplenn_jax.training.hosts import is_leader

        if not resume:
            out = out or fresh_name()
            flags.setdefault("data", SAMPLE)
        watchers = [
            *([] if choosing else [Log(tell)]),
            ProgressBar(),
            *([TensorBoard(out)] if tensorboard else []),
        ]
        request = Request(
            out, resume, watchers if is_leader() else [], model_file=model_file, overwrite=overwrite
        )
        profiler = Profiler()
        try:
            model = (run_auto if choosing else run_train)(
                flags, profiler.watching(request) if profile else request
            )
        except KeyboardInterrupt:
            if out and (out / CONFIG).exists():
                tell(f"the run is saved; go on with: simplenn train --out {shlex.quote(str(out))} --resume")
            raise
        if profile and model.result["settings"]["exact_head"]:
            tell("an exact head takes no step, so there is no profile")
            profile = False
        measured = profiler.profile() if profile else None
        if out and is_leader():
            if measured:
                show_profile(measured, out, quiet=as_json)
            if as_json:
                say_json(model.result | {"folder": str(out)})
            else:
                _report(model, out, choosing)
        exit_if_failed(model.result)

    command.__doc__ = about
    return command


train = training_command("Train a network, and write a run folder.", choosing=False)
