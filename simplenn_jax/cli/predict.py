"""simplenn predict"""

from pathlib import Path
from typing import Annotated, Any

import typer

from simplenn_jax.base.errors import InputError, check_int, naming
from simplenn_jax.base.written import Kind
from simplenn_jax.cli.options import READING, Json, Overwrite, flags_of, hidden, ignored, one_of, with_flags
from simplenn_jax.cli.output import percent, say, say_file, say_json, say_table, tell
from simplenn_jax.cli.session import configure_for

_MOST_CONFUSION = 30


def _show(report: dict[str, Any], metrics: Any, total: int, top_k: int | None) -> None:
    from simplenn_jax.reports.predictions import table_of_outputs

    first, *others = metrics
    say(f"{first.title}: {first.text(report[first.name])} of {report['count']} images")
    if report["copies"] == total:
        say("every one of them is an exact copy of a training image, so this tells nothing of new images")
    elif report["copies"]:
        figure = first.text(report[f"{first.name}_with_copies"])
        say(f"{report['copies']} more are exact copies of training images; with them it is {figure}")
    for metric in (metric for metric in others if report[metric.name] is not None):
        say(f"{metric.title}: {metric.text(report[metric.name])}")
    if "classes" not in report:
        if report["outputs"]:
            say_table(*table_of_outputs(report["outputs"]))
        return
    if top_k:
        say(f"top-{top_k} accuracy: {percent(report['top_k_accuracy'])}")
    classes, wide = report["classes"], len(report["classes"]) > _MOST_CONFUSION
    header = ["class", "images", "accuracy", *(f"as {c['label']}" for c in classes if not wide)]
    pairs = zip(classes, report["confusion"], strict=True)
    say_table(
        header, [(c["label"], c["count"], percent(c["accuracy"]), *([] if wide else row)) for c, row in pairs]
    )


@with_flags(READING)
def predict(
    model_path: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="A model, run folder or simpleNN .mat.")
    ] = None,
    data: Annotated[
        str | None, typer.Argument(metavar="DATA", help="Images, with or without labels.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write labels and probabilities to this CSV file.")] = None,
    top_k: Annotated[int | None, typer.Option("--top_k", help="Also give the top-k accuracy.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    model_flag: Annotated[str | None, hidden("--model")] = None,
    test_set: Annotated[str | None, hidden("--test_set")] = None,
    bsize: Annotated[str | None, hidden("--bsize")] = None,
    loss: Annotated[str | None, hidden("--loss")] = None,
    **given: Any,
) -> None:
    """Predict with a saved model. Where DATA has a test part, that part is used."""
    model_path, data = one_of("MODEL", model_path, model_flag), one_of("DATA", data, test_set)
    if model_path is None or data is None:
        raise InputError("give a model and data: simplenn predict MODEL DATA")
    ignored("--bsize", bsize, "the chunk size follows from the network")
    ignored("--loss", loss, "predictions do not depend on it")
    check_int("top_k", 1 if top_k is None else top_k)
    flags = flags_of(given)
    configure_for(None)

    from simplenn_jax.data.load import load_dataset
    from simplenn_jax.reports.predictions import Predictions
    from simplenn_jax.store.csv_text import csv_lines, write_csv
    from simplenn_jax.store.outputs import check_output, with_folder
    from simplenn_jax.trained.model import load_model

    if out is not None:
        check_output(out, Kind.PREDICTIONS, [model_path, data, flags.get("table")], overwrite)
    model = load_model(model_path)
    if top_k and model.task != "classification":
        raise InputError(f"--top_k ranks classes, which a model for {model.task} does not have")
    reading = model.reading_of_new_data
    if "pixel_order" in flags:  # It then holds for any way of storing the images.
        reading["like"] = [None, *reading["like"][1:]]
    dataset = load_dataset(data, **reading | flags, labelled=False, part="test")
    if out is not None:
        check_output(out, Kind.PREDICTIONS, dataset.inputs, overwrite)
    predictions = Predictions(model, dataset)
    prints_table = out is None and not as_json and not predictions.are_scored
    if out is not None:
        with naming(out):
            write_csv(with_folder(out), predictions.header(), predictions.rows())
    if prints_table:
        say_file(csv_lines(predictions.header(), predictions.rows()))
    elif as_json:
        say_json(predictions.report(top_k))
    elif predictions.are_scored:
        _show(predictions.report(top_k), model.meaning.metrics, len(dataset), top_k)
    is_uncalibrated = model.meaning.has_probabilities and model.loss == "mse" and not model.calibration
    if is_uncalibrated and (out is not None or prints_table):
        tell("under mse, the probabilities rank the classes but are not calibrated; train with --calibrate")
