"""Files of earlier format versions, brought to today's. Nothing else knows how they differed."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Json = dict[str, Any]


def model(arrays: Arrays, header: Json, paths: list[str]) -> tuple[Arrays, Json]:
    """`paths` are those of the network's weights."""
    version = header["format_version"]
    if version == 1:  # It numbered the weights in the order of their leaves.
        arrays = arrays | {f"params.{path}": arrays[f"params.{place}"] for place, path in enumerate(paths)}
    if version < 3:
        unsaid = {"mirror": False, "pretrained": None, "calibration": None, "C": None, "low": None}
        header = unsaid | header | {"task": "classification", "reading": _reading(header["reading"])}
    return arrays, {"units": None, "tuned": True} | header


def _reading(arguments: Json) -> Json:
    """Of `load_dataset`. Images were always cropped, and `like` ended in a revision of the readers."""
    return arguments | {"crop": True} | ({"like": arguments["like"][:3]} if "like" in arguments else {})


def settings(recorded: Json, version: int) -> Json:
    """With what a run did before a setting existed, where that is not the setting's default."""
    return {"keep": "best", "crop": True, "kernels": "xla"} | recorded if version < 3 else recorded


def config(record: Json) -> Json:
    version = record["format_version"]
    if version >= 3:
        return record

    def part(entry: Json | None) -> Json | None:
        source = entry and entry.get("source")
        unsaid = {"like": ["rows"], "task": "classification", "split_by": "none"}
        return entry | {"source": unsaid | _reading(source)} if entry and source else entry

    return record | {
        "settings": settings(record["settings"], version),
        "data": {name: part(entry) for name, entry in record["data"].items()},
        "times_horizon": False,
        "counts_waiting": False,
        "backend": {"kernels": "xla"},
        "revised": list(_revised(record, version)),
    }


def _revised(record: Json, version: int) -> Iterator[str]:
    """The parts of the run's method that give other bits today."""
    used, layers = record["settings"], json.dumps(record["network"])
    if version == 1 and used["solver"] == "fast-newton":
        yield "fast-newton's method"
    if version == 1 and used.get("preconditioner"):
        yield "the draw of patches for Kronecker factors"
    if version == 1 and "dropout" in layers and (used["flip"] or used["shift"]):
        yield "the draw of dropout beside augmentation"
    if used["solver"] in ("sgd", "adam"):
        yield f"the order in which {used['solver']} draws its batches"
    if version == 2 and used["solver"] == "fast-newton":
        yield "fast-newton's step for a matrix that is 129 to 256 wide"
    if used["solver"] == "fast-newton" and used.get("pretrained"):
        yield "the step of pretrained weights that begin with zeros"
    if "whiten" in layers or record["initial_sha256"]:
        yield "the fit of a whitening layer or a new head"


def checkpoint(
    arrays: Arrays, header: Json, solver: str, first_state: Callable[[], Arrays]
) -> tuple[Arrays, Json]:
    """Its arrays, and the rest of the logbook."""
    version, memo = header["format_version"], dict(header["memo"])
    if version == 1 and solver == "fast-newton":
        # That was another method. Its weights and its place in the run carry over.
        kept = ("best", "state.params", "state.average", "state.block", "state.progress")
        arrays = first_state() | {name: array for name, array in arrays.items() if name.startswith(kept)}
    if version == 1:
        memo["best_iteration"] = _best_iteration(memo)
    if version < 3:
        merit = memo.pop("merit")
        leader = {"iteration": memo["best_iteration"], "f": memo["f"], "merit": merit, "error": 0.0}
        memo["leader"] = None if merit is None else leader
    return arrays, memo


def _best_iteration(memo: Json) -> int | None:
    """The first record with the best validation, or else the last."""
    history = memo["history"]
    merits = [-r["val_loss"] if "val_loss" in r else r["val_accuracy"] for r in history]
    if memo["merit"] is not None and memo["merit"] in merits:
        return merits.index(memo["merit"]) + 1
    return len(history) or None


def history(records: list[Json]) -> list[Json]:
    """Before version 3 a record had no `passes`. Outside Newton's method, each stood for an epoch."""
    return [
        record if "cg_steps" in record else {"passes": record["iteration"]} | record for record in records
    ]
