"""simplenn profile"""

from pathlib import Path
from typing import Annotated, Any

import typer

from simplenn_jax.cli.options import Data, Json, flags_of, with_flags
from simplenn_jax.cli.output import say, say_json, say_table, tell
from simplenn_jax.cli.session import configure_for, exit_if_failed


def show_profile(measured: Any, out: Path, quiet: bool) -> None:
    measured.save(out)
    tell(f"for callers, children and source lines, open {out / 'profile.html'}")
    if quiet:
        return
    summary = measured.summary
    rows = [
        (
            f["name"],
            f["calls"] or "",
            f"{f['total_seconds']:.3f}",
            f"{f['self_seconds']:.3f}",
            f["gflops"] and f"{f['gflops']:.0f}",
        )
        for f in summary["functions"]
    ]
    say_table(("function", "calls", "total s", "self s", "GFLOP/s"), rows)
    say(f"{summary['seconds']:.2f} s in all; this machine's limit is {summary['machine_gflops']:.0f} GFLOP/s")


@with_flags()
def profile(
    data: Data = None,
    out: Annotated[Path | None, typer.Option(help="The run folder, where the page and the trace go.")] = None,
    as_json: Json = False,
    **given: Any,
) -> None:
    """Train briefly, and show where the time goes."""
    flags = flags_of(given, data)
    configure_for(flags.get("devices"))

    from simplenn_jax.compat.log import Log
    from simplenn_jax.reports.profile import Profiler, shortened
    from simplenn_jax.runs.job import job_from_flags
    from simplenn_jax.runs.run import Run
    from simplenn_jax.store.files import fresh_name

    run, out = Run(shortened(job_from_flags(flags))), out or fresh_name()
    profiler = Profiler(run.loop)
    result = run.execute(out, observers=[profiler, Log(tell)]).result
    measured = profiler.profile()
    show_profile(measured, out, quiet=as_json)
    if as_json:
        say_json(measured.summary)
    exit_if_failed(result)
