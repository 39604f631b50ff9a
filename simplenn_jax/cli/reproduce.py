"""simplenn reproduce"""

import contextlib
import sys

import typer

from simplenn_jax.cli.function import Function, loaded
from simplenn_jax.cli.options import FLAGS, Json, Moved, RunFolder
from simplenn_jax.cli.output import say, say_json, tell
from simplenn_jax.cli.session import configure_for, recorded_devices
from simplenn_jax.config.options import read_flags


def reproduce(
    run: RunFolder,
    data: Moved = None,
    val: Moved = None,
    test: Moved = None,
    as_json: Json = False,
    function: Function = None,
) -> None:
    """Repeat a run, and say whether its weights are identical. Exits with 1 if not."""
    configure_for(recorded_devices(run))

    from simplenn_jax.compat.log import Log
    from simplenn_jax.runs.reproduce import repeat, repeat_function

    moved = read_flags({"data": data, "val": val, "test": test}, FLAGS)
    if function is None:
        outcome = repeat(run, moved, [Log(tell)])
    else:
        with contextlib.redirect_stdout(sys.stderr):  # What the function prints is not our result.
            outcome = repeat_function(run, moved, loaded(function))
    if as_json:
        say_json(outcome._asdict())
    else:
        first = f", first at iteration {outcome.first_difference}" if outcome.first_difference else ""
        say("the weights are identical" if outcome.identical else f"the weights differ{first}")
        for change in outcome.changes or ([] if outcome.identical else ["nothing that the run recorded"]):
            say(f"changed: {change}")
    raise typer.Exit(0 if outcome.identical else 1)
