"""What outside programs can rely on, as a set of facts.

To pin those that a release's manual shows, run `python -m tests.release.surface > tests/release/COMMIT.txt`.
"""

import contextlib
import dataclasses
import enum
import inspect
import io
import json
import re
import tempfile
from pathlib import Path

import typer

import simplenn_jax as snn
from simplenn_jax.cli import app, session
from simplenn_jax.models.wrapping.wrapped import Wrapped
from simplenn_jax.sklearn import AutoClassifier, NewtonClassifier
from tests.cases import write_tiny_files

SOLVERS = ("newton", "fast-newton", "sgd", "adam")


def arguments(name, function):
    """Yields each argument's name and place. A required one is a fact that must not be new."""
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        if argument.kind in (argument.VAR_KEYWORD, argument.VAR_POSITIONAL):
            yield f"{name} takes {argument}".partition(":")[0]
            continue
        if argument.name == "self":
            continue
        yield f"{name} takes {argument.name}"
        if argument.kind != argument.KEYWORD_ONLY:
            yield f"{name} takes {argument.name} at {place}"
        if argument.default is argument.empty:
            yield f"required: {name} {argument.name}"


def members(name, cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    yield from (f"{name} has {field}" for field in fields)
    if issubclass(cls, snn.Layer | snn.Solver) and cls not in (snn.Layer, snn.WeightedLayer, snn.Solver):
        return  # The manual shows the methods of the base classes alone.
    for owner in reversed(cls.__mro__):
        for member in vars(owner) if owner.__module__.startswith("simplenn_jax") else ():
            if member[0] != "_" and not member.startswith("set_"):
                yield f"{name} has {member}"
                if inspect.isfunction(method := getattr(cls, member)):
                    yield from arguments(f"{name}.{member}", method)


def python_surface():
    public = {name: getattr(snn, name) for name in snn.__all__ if name != "compat"}
    public |= {f"compat.{name}": getattr(snn.compat, name) for name in snn.compat.__all__}
    public |= {f"sklearn.{cls.__name__}": cls for cls in (AutoClassifier, NewtonClassifier)}
    for name, value in public.items():
        yield f"name {name}"
        if isinstance(value, enum.EnumType):
            yield from (f"{name} {place} is {item.name} = {item.value}" for place, item in enumerate(value))
        elif not (inspect.isclass(value) and issubclass(value, Exception)):
            yield from arguments(name, value)
        if inspect.isclass(value):
            yield from members(name, value)
    for function in (snn.stepper, snn.laplace, snn.spectrum, snn.profile):
        yield from members(f"{function.__name__}()", inspect.signature(function).return_annotation)
    yield from members("wrap()", Wrapped)
    for function in (snn.fit, snn.reproduce):
        fields = inspect.signature(function).return_annotation._fields
        yield f"{function.__name__} gives {' '.join(fields)}"


def command_surface():
    for name, command in typer.main.get_command(app.app).commands.items():
        places = iter(range(9))
        for option in command.params:
            spellings = option.opts if option.param_type_name == "option" else [f"argument {next(places)}"]
            for spelling in spellings:
                values = 0 if getattr(option, "is_flag", False) else option.nargs
                default = option.default or None
                yield f"simplenn {name} takes {spelling} with {values} values, default {default}"
                if option.required:
                    yield f"required: simplenn {name} {spelling}"


def keys(name, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{name}.{key}"
            yield from keys(f"{name}.{key}", inner)
    for item in value if isinstance(value, list) else ():
        yield from keys(f"{name}[]", item)


def printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert app.run([*map(str, words)]) == 0
    return out.getvalue()


def file_surface():
    """Runs every command that writes JSON or CSV, in the current folder."""
    data, _, net, *_ = write_tiny_files(Path())
    for solver in SOLVERS:
        flags = [data, "--net", net, "--solver", solver, "--val", 0.2, "--devices", 1, "--time_max", 1e-9]
        yield from keys("train --json", json.loads(printed("train", *flags, "--out", solver, "--json")))
        for key, value in json.loads(Path(solver, "config.json").read_text())["settings"].items():
            if key not in ("devices", "time_max"):
                yield f"{solver} has the default {key} = {value!r}"
        limit = "--iter_max" if solver == "newton" else "--epoch_max"
        printed("train", "--out", solver, "--resume", "--time_max", 1e9, limit, 1)
        for file in ("config.json", "result.json", "metrics.jsonl"):
            yield from keys(file, json.loads(Path(solver, file).read_text()))
        yield from (f"a run writes {file.name}" for file in Path(solver).iterdir())
    one_epoch = [data, "--net", net, "--solver", "sgd", "--devices", 1, "--epoch_max", 1]
    for words in (
        ["data", data],
        ["memory", *one_epoch],
        ["profile", *one_epoch],
        ["predict", "sgd", data, "--top_k", 2],
        ["reproduce", "sgd"],
    ):
        yield from keys(f"{words[0]} --json", json.loads(printed(*words, "--json")))
    yield from keys(
        "auto --json",
        json.loads(printed("auto", data, "--net", net, "--no_flip", "--epoch_max", 1, "--json")),
    )
    fixed = {"data": data, "net": net, "solver": "sgd", "devices": 1, "epoch_max": 1, "val": 0.2}
    snn.sweep({"train": fixed, "grid": {"C": [1]}}, "sweep")
    yield from keys("sweep.json", json.loads(Path("sweep", "sweep.json").read_text()))
    for file in ("trials.csv", "summary.csv"):
        yield from (f"{file} has {c}" for c in Path("sweep", file).read_text().splitlines()[0].split(","))


def surface():
    return {*python_surface(), *command_surface(), *file_surface()}


def shown(facts, root):
    """Those whose names all stand in the manual."""
    manual = " ".join(page.read_text("utf-8") for page in (root / "README.md", *root.glob("docs/*.md")))
    words = {*re.findall(r"\w+", manual), "required"}
    subjects = {fact: re.split(r" (?:at|with|=) ", fact)[0] for fact in facts}
    kept = {fact for fact in facts if words.issuperset(re.findall(r"[A-Za-z_]\w*", subjects[fact]))}
    # Whatever a pinned function requires is pinned with it, so that a new requirement shows.
    called = {f"required: {fact.partition(' takes ')[0]}" for fact in kept}
    return sorted(kept | {fact for fact in facts if fact.rpartition(" ")[0] in called})


if __name__ == "__main__":
    session.configure = lambda *args, **kwargs: None
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        found = surface()
    print("\n".join(shown(found, Path(__file__).parents[2])))
