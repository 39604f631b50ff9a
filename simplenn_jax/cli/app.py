"""The `simplenn` command, and its exit statuses."""

import gc
import os
import sys

import typer

from simplenn_jax.base.errors import InputError, is_out_of_memory
from simplenn_jax.cli import (
    auto,
    data,
    export,
    inspect,
    memory,
    plot,
    predict,
    profile,
    reproduce,
    sweep,
    train,
)
from simplenn_jax.cli.options import GroupedCommand, respell
from simplenn_jax.cli.output import show_notices, tell

app = typer.Typer(
    help="Train convolutional networks with Newton's method.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for _module in (auto, train, predict, data, inspect, memory, profile, sweep, reproduce, plot, export):
    _name = _module.__name__.rpartition(".")[2]
    app.command(_name, cls=GroupedCommand)(vars(_module)[_name])


def run(arguments: list[str]) -> int:
    """0 if it worked, 1 if training failed, 2 for bad input, 130 if interrupted."""
    show_notices()
    try:
        app(respell(arguments), prog_name="simplenn")
    except SystemExit as end:
        return int(end.code or 0)
    except InputError as error:
        tell(f"error: {error}")
        return 2
    except (OSError, MemoryError) as error:
        tell(f"error: {str(error) or 'out of memory'}")
    except Exception as error:
        if type(error).__name__ != "JaxRuntimeError":
            raise
        lost = "a device failed, or another process of the job was lost"
        cause = "out of memory; lower --memory or --chunk" if is_out_of_memory(error) else lost
        tell(f"error: {cause}: {str(error).splitlines()[0]}")
    return 1


def main() -> None:
    # Imports and tracing make millions of lasting objects, which the collector would keep visiting.
    gc.set_threshold(100_000)
    status = run(sys.argv[1:])
    if status in (1, 130):
        # An ordinary exit would wait for an abandoned computation, or for a lost process.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
