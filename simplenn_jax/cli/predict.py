"""simplenn predict"""

from pathlib import Path
from typing import Annotated, Any

import typer

from simplenn_jax.base.errors import InputError, check_int, naming
from simplenn_jax.cli.options import Json, flags_of, hidden, ignored, one_of, with_flags
from simplenn_jax.cli.output import percent, say, say_json, say_table, tell
from simplenn_jax.cli.session import configure_for
from simplenn_jax.runs.inputs import READING

_MOST_CONFUSION = 30


def _show(report: dict[str, Any], top_k: int | None) -> None:
    say(f"accuracy: {percent(report['accuracy'])} of {report['count']} images")
    if report["balanced_accuracy"] is not None:
        say(f"balanced accuracy: {percent(report['balanced_accuracy'])}")
    if top_k:
        say(f"top-{top_k} accuracy: {percent(report['top_k_accuracy'])}")
    classes, wide = report["classes"], len(report["classes"]) > _MOST_CONFUSION
    header = ["class", "images", "accuracy", *(f"as {c['label']}" for c in classes if not wide)]
    pairs = zip(classes, report["confusion"], strict=True)
    say_table(
        header, [(c["label"], c["count"], percent(c["accuracy"]), *([] if wide else row)) for c, row in pairs]
    )


def _table(model: Any, z: Any, files: Any) -> tuple[list[str], list[list[Any]]]:
    names, predicted = [] if files is None else files.tolist(), model.labels[z.argmax(1)].tolist()
    header = ["file" if names else "instance", "label", *(f"p({label})" for label in model.labels.tolist())]
    rows = zip(
        names or range(len(z)),
        predicted,
        model.probabilities(z.astype(float)).round(8).tolist(),
        strict=True,
    )
    return header, [[name, label, *probabilities] for name, label, probabilities in rows]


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
    if out is not None and out.resolve() in (Path(data).resolve(), Path(model_path).resolve()):
        raise InputError(f"--out {out} would overwrite an input; choose another file")
    flags = flags_of(given)
    configure_for(None)

    from simplenn_jax.data.labels import class_indices
    from simplenn_jax.data.load import load_dataset
    from simplenn_jax.reports.data import by_class
    from simplenn_jax.store.csv_text import csv_text, write_csv
    from simplenn_jax.trained.model import load_model, top_k_accuracy
    from simplenn_jax.training.verdict import measures_of

    model = load_model(model_path)
    reading = model.reading_of_new_data
    if "pixel_order" in flags:  # It then holds for any way of storing the images.
        reading["like"] = [None, *reading["like"][1:]]
    dataset = load_dataset(data, **reading | flags, labelled=False, part="test")
    z = model.scores(dataset)
    report: dict[str, Any] = {"accuracy": None, "count": len(dataset)}
    if dataset.labels is not None:
        indices = class_indices(dataset.labels, model.labels, "test")
        report |= {"accuracy": top_k_accuracy(z, indices), **by_class(model.labels, z.argmax(1), indices)}
        report["balanced_accuracy"] = measures_of(z.argmax(1), indices).balanced
        report |= {"top_k_accuracy": top_k_accuracy(z, indices, top_k)} if top_k else {}
    elif as_json:
        report["labels"] = model.labels[z.argmax(1)].tolist()
    if out is not None:
        with naming(out):
            write_csv(out, *_table(model, z, dataset.names))
    if as_json:
        say_json(report)
    elif dataset.labels is not None:
        _show(report, top_k)
    elif out is None:
        for line in csv_text(*_table(model, z, dataset.names)).splitlines():
            say(line)
    if (
        model.loss == "mse"
        and not model.calibration
        and (out is not None or (dataset.labels is None and not as_json))
    ):
        tell("under mse, the probabilities rank the classes but are not calibrated; train with --calibrate")
