"""Files of earlier format versions, brought to today's. Nothing else knows how they differed."""

from collections.abc import Callable
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


def settings(recorded: dict[str, Any], version: int) -> dict[str, Any]:
    """With what a run did before a setting existed, where that is not the setting's default."""
    return {"keep": "best"} | recorded if version < 3 else recorded


def checkpoint(
    arrays: Arrays, header: dict[str, Any], solver: str, first_state: Callable[[], Arrays]
) -> tuple[Arrays, dict[str, Any]]:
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
        leader = {"iteration": memo["best_iteration"], "f": memo["f"], "merit": merit, "loss_error": 0.0}
        memo["leader"] = None if merit is None else leader
    return arrays, memo


def _best_iteration(memo: dict[str, Any]) -> int | None:
    """The first record with the best validation, or else the last."""
    history = memo["history"]
    merits = [-r["val_loss"] if "val_loss" in r else r["val_accuracy"] for r in history]
    if memo["merit"] is not None and memo["merit"] in merits:
        return merits.index(memo["merit"]) + 1
    return len(history) or None
