"""simplenn memory"""

from typing import Annotated, Any

import typer

from simplenn_jax.cli.options import Json, flags_of, with_flags
from simplenn_jax.cli.output import say, say_json, say_table
from simplenn_jax.cli.session import configure_for

# The flags that the memory depends on.
_LISTED = "val test net init iter_max epoch_max pretrained freeze solver calibrate group resize dim devices"
_LISTED += " memory chunk kernels float64 stream low_memory GNsize CGmax product preconditioner"
_LISTED += " first_batch horizon bsize"


def _show(report: dict[str, Any]) -> None:
    from simplenn_jax.base.sizes import format_size

    kinds = ("forward", "backward", "params")
    rows = [
        (row["name"], "x".join(map(str, row["shape"])), f"{row['parameters']:,}", f"{row['flops']:,}")
        + tuple(format_size(row[f"{kind}_bytes"]) for kind in kinds)
        for row in report["layers"]
    ]
    say_table(("layer", "output", "parameters", "FLOPs per image", *kinds), rows)
    totals = ", ".join(f"{kind} {format_size(report[f'{kind}_bytes'])}" for kind in (*kinds, "fixed", "pool"))
    say("")
    say(f"for a chunk of {report['chunk']}: {totals}")
    say("")
    sums = {"peak": "peak_bytes", "peak at worst": "most_bytes", "budget": "budget_bytes"}
    parts = [*report["parts"].items(), *((name, report[key]) for name, key in sums.items())]
    say_table(("the run", "memory"), [(name, format_size(size)) for name, size in parts])
    if report["product"]:
        say(f"product: {report['product']}")
    if report["low_memory"]:
        say("with --low_memory")
    if not report["fits"]:
        say(f"it does not fit: {report['advice']}")


@with_flags(listed=_LISTED.split())
def memory(
    data: Annotated[
        str | None, typer.Argument(help="Take the sizes from this data.", metavar="[DATA]")
    ] = None,
    instances: Annotated[int, typer.Option(help="Training images, without DATA.")] = 50_000,
    classes: Annotated[int, typer.Option(help="Classes, without DATA.")] = 10,
    as_json: Json = False,
    **given: Any,
) -> None:
    """Predict a run's memory. It needs no data."""
    flags = flags_of(given, data)
    configure_for(flags.get("devices"))

    from simplenn_jax.config.config import configured
    from simplenn_jax.models.network.network import Network
    from simplenn_jax.reports.memory import assumed_workload, report_for
    from simplenn_jax.runs.stages.load import initial_model, load
    from simplenn_jax.runs.stages.resolve import workload_of
    from simplenn_jax.store.networks import network_of
    from simplenn_jax.trained.start import starting_network, trained_part

    config = configured(flags)
    if data is None:
        start, size = initial_model(config), config.images.resize
        dim = (*size, flags.get("dim", [3])[-1]) if size else flags.get("dim")
        net = network_of(start.net if start else config.sources.net, dim, classes)
        net, _ = trained_part(config, Network(dim, net.layers) if dim and config.transfer.pretrained else net)
        work = assumed_workload(net, config, instances, bool(flags.get("val")))
    else:
        config, inputs = load(config)
        net, depth = trained_part(config, starting_network(config, inputs))
        work = workload_of(config, inputs, net, depth)
    report = report_for(net, config, work)
    say_json(report) if as_json else _show(report)
