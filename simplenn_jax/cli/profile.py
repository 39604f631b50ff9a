"""simplenn profile"""

from pathlib import Path
from typing import Annotated, Any

import typer

from simplenn_jax.cli.options import READING, Data, Json, flags_of, with_flags
from simplenn_jax.cli.output import say, say_json, say_table, tell
from simplenn_jax.cli.session import configure_for, exit_if_failed

# The flags that the time of a step depends on, and the limits.
_LISTED = "net init time_max iter_max epoch_max step_max pretrained freeze solver loss group resize"
_LISTED += " flip shift devices memory chunk kernels float64 bfloat16 fast_math stream low_memory"
_LISTED += " GNsize xi CGmax product preconditioner first_batch bsize"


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


@with_flags(listed=[*READING, *_LISTED.split()])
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
    from simplenn_jax.runs.request import Request
    from simplenn_jax.runs.train import run_train
    from simplenn_jax.store.files import fresh_name

    out = out or fresh_name()
    profiler = Profiler()
    result = run_train(shortened(flags), profiler.watching(Request(out, watchers=[Log(tell)]))).result
    measured = profiler.profile()
    show_profile(measured, out, quiet=as_json)
    if as_json:
        say_json(measured.summary)
    exit_if_failed(result)
