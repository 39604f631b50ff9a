"""simplenn memory"""

from typing import Annotated, Any

import typer

from simplenn_jax.cli.options import Json, flags_of, with_flags
from simplenn_jax.cli.output import say, say_json, say_table
from simplenn_jax.cli.session import configure_for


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


@with_flags()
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

    from simplenn_jax.models.network.network import Network
    from simplenn_jax.reports.memory import assumed_workload, report_for
    from simplenn_jax.runs.job import initial_model, job_from_flags, resolve_network
    from simplenn_jax.runs.prepare import network_and_workload, trained_part
    from simplenn_jax.training.settings import Settings

    if data is None:
        settings = Settings().with_flags(flags)
        start = initial_model(settings, flags.get("init"), flags.get("net"))
        dim = (*settings.resize, flags.get("dim", [3])[-1]) if settings.resize else flags.get("dim")
        net = resolve_network(start.net if start else flags.get("net"), dim, classes)
        net, _ = trained_part(Network(dim, net.layers) if dim and settings.pretrained else net, settings)
        work = assumed_workload(net, settings, instances, bool(flags.get("val")))
    else:
        job = job_from_flags(flags)
        settings, (net, work) = job.settings, network_and_workload(job)
    report = report_for(net, settings, work)
    say_json(report) if as_json else _show(report)
