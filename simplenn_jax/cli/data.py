"""simplenn data"""

from pathlib import Path
from typing import Annotated, Any

import typer

from simplenn_jax.base.errors import naming
from simplenn_jax.base.written import Kind
from simplenn_jax.cli.options import READING, Data, Json, Overwrite, flags_of, with_flags
from simplenn_jax.cli.output import say, say_json, say_table


def _show_labels(facts: dict[str, Any]) -> None:
    classes, outputs = facts["classes"], facts["outputs"]
    if classes:
        say(f"{len(classes)} classes")
        say_table(("class", "images"), [(c["label"], c["count"]) for c in classes])
    elif not outputs:
        say("no labels")
    elif facts["task"] == "multilabel":
        say(f"{len(outputs)} tags, for the task multilabel")
        say_table(("tag", "images"), [(tag["label"], tag["count"]) for tag in outputs])
    else:
        say("numbers, for the task regression")
        ends = ("least", "mean", "largest")
        say_table(("number", *ends), [(o["label"], *(f"{o[end]:.10g}" for end in ends)) for o in outputs])


@with_flags([*READING, "task", "resize", "crop"])
def data(
    path: Data = None,
    out: Annotated[Path, typer.Option(help="Where to draw the sheet of samples.")] = Path("samples.png"),
    overwrite: Overwrite = False,
    as_json: Json = False,
    **given: Any,
) -> None:
    """Say what was understood of DATA, and draw a sheet of its images."""
    from simplenn_jax.data.load import SAMPLE, load_dataset
    from simplenn_jax.data.resizing import small_size
    from simplenn_jax.reports.data import describe_dataset, draw_sheet
    from simplenn_jax.store.outputs import check_output, with_folder

    flags = flags_of(given)
    flags.setdefault("resize", None if "dim" in flags else small_size)
    check_output(out, Kind.SHEET, [path], overwrite)
    dataset = load_dataset(path or SAMPLE, **flags, labelled=False)
    check_output(out, Kind.SHEET, dataset.inputs, overwrite)
    facts = describe_dataset(dataset)
    with naming(out):
        draw_sheet(dataset, with_folder(out))
    if as_json:
        say_json(facts | {"sheet": str(out)})
        return
    parts = {"validation": facts["val_count"], "testing": facts["test_count"]}
    test = "".join(f", and {count} more for {use}" for use, count in parts.items() if count)
    say(f"{facts['count']} images of shape {'x'.join(map(str, facts['shape']))}{test}")
    low, high = facts["range"]
    say(f"pixels run from {low:g} to {high:g}; training will divide them by {facts['scale']:g}")
    _show_labels(facts)
    if facts["groups"]:
        say(f"{facts['groups']} groups, each of which stays on one side of every split")
    say(f"samples are drawn in {out}; if they lie on their side, change --pixel_order")
