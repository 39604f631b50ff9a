"""What the curvature tells about a finished run."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from simplenn_jax.base.compiling import call
from simplenn_jax.base.errors import InputError
from simplenn_jax.base.mapped import gathered
from simplenn_jax.curvature.laplace import posterior_over
from simplenn_jax.curvature.spectrum import spectrum_over
from simplenn_jax.data.dataset import Dataset, held_out_rows, required_labels, some_rows
from simplenn_jax.data.labels import class_indices
from simplenn_jax.objective.examples import evenly
from simplenn_jax.objective.execution import replicate
from simplenn_jax.runs.job import recorded_job
from simplenn_jax.runs.prepare import prepare
from simplenn_jax.runs.start import parts_of
from simplenn_jax.store import files
from simplenn_jax.store.record import changes_of_run, read_record
from simplenn_jax.tasks.calibration import Reliability, reliability
from simplenn_jax.trained.model import load_model, softmax

_VALUES, _PROBES, _TOLERANCE = 10, 8, 0.05
# The spectrum takes some 70 products, so it is that of a sample: one image in so many, within these bounds.
_ONE_IN, _SAMPLE_BOUNDS = 40, (64, 1000)
_SHOWN, _MOST_SCORED = 48, 10_000


class Suspect(NamedTuple):
    place: int  # In DATA, before any split.
    name: str | None
    image: np.ndarray
    label: Any
    likelier: Any
    score: float


@dataclasses.dataclass(frozen=True)
class Inspection:
    """`reliabilities` are of the plain softmax and, if the model is calibrated, of its own probabilities."""

    run: str
    instances: int
    eigenvalues: list[float]
    trace: float
    sampled: int
    scored_on: str
    reliabilities: dict[str, Reliability]
    C: float
    best_C: float
    evidence: dict[float, float]
    order: list[int]
    doubted: int  # The images whose label another one leads.
    shown: list[Suspect]

    @property
    def summary(self) -> dict[str, Any]:
        """What `simplenn inspect --json` prints."""
        error = list(self.reliabilities.values())[-1].error
        figures = {"eigenvalues": self.eigenvalues, "trace": self.trace, "calibration_error": error}
        return figures | {"calibration_part": self.scored_on, "best_C": self.best_C, "suspects": self.order}


def _job(folder: Path, config: Mapping[str, Any], flags: Mapping[str, str]) -> Any:
    files.check_has_model(folder)
    for part, entry in config["data"].items():
        source = (entry or {}).get("source")
        if entry and "share" not in entry and not entry.get("own") and part not in flags:
            if not source:
                raise InputError(
                    f"{folder}: its {part} came from Python; save it to a file, and give that with --{part}"
                )
            if Path(source["path"]).is_absolute() and not Path(source["path"]).exists():
                raise InputError(
                    f"{folder}: its {part} has moved from {source['path']}; give its new place with --{part}"
                )
    return recorded_job(folder, config, flags)


def inspect_run(folder: Path, flags: Mapping[str, str], tell: Callable[[str], None]) -> Inspection:
    """`flags` give the new places of data that has moved. `tell` hears of each stage."""
    if (config := read_record(folder, files.CONFIG)) is None:
        raise InputError(f"{folder}: it has no {files.CONFIG}, so it is not a run folder")
    job, model, key = _job(folder, config, flags), load_model(folder), jax.random.key(0)
    parts, entries = parts_of(job, config)
    if changes := changes_of_run(config, config | {"data": entries}):
        raise InputError(f"{folder}: its data has changed since the run: {'; '.join(changes)}")
    labels, places = required_labels(job.data), np.arange(len(job.data))
    places = (
        places[~held_out_rows(labels, job.val, job.settings.seed)] if isinstance(job.val, float) else places
    )

    with jax.enable_x64(job.settings.float64):
        tell(f"[1/4] the Kronecker factors of {len(places)} images")
        loop, front, *_ = prepare(
            job.with_flags(devices=min(config["settings"]["devices"], jax.device_count())), config
        )
        objective = dataclasses.replace(loop.objective, bfloat16=False)
        params = replicate(loop.mesh, tuple(model.params[len(front.params) :]))
        posterior = posterior_over(objective, params, loop.data, key)
        size = min(int(np.clip(len(places) // _ONE_IN, *_SAMPLE_BOUNDS)), len(places))
        tell(f"[2/4] the spectrum, on {size} of them")
        sample = loop.data if size == len(places) else call(lambda data: evenly(data, size), loop.data)
        weights = sum(leaf.size for leaf in jax.tree.leaves(params))
        top = spectrum_over(objective, params, sample, min(_VALUES, weights), key, _TOLERANCE, _PROBES)
    del loop, sample

    named: dict[str, Dataset | None] = {"test": parts.test, "validation": parts.val, "training": parts.train}
    scored_on, scored = next((name, part) for name, part in named.items() if part is not None)
    tell(f"[3/4] the probabilities, on the {scored_on} data")
    scored = scored if len(scored) <= _MOST_SCORED else scored[some_rows(len(scored), _MOST_SCORED)]
    z, indices = model.scores(scored), class_indices(required_labels(scored), model.labels, scored_on)
    curves = {"plain softmax": reliability(softmax(z), indices)}
    curves |= {"calibrated": reliability(model.probabilities(z), indices)} if model.calibration else {}

    tell("[4/4] the suspect labels")
    (scores, likelier), classes = model.suspicion(parts.train, job.settings.C), np.unique(labels[places])
    order = np.argsort(-scores, kind="stable")
    shown = [
        Suspect(
            int(places[i]),
            None if job.data.names is None else str(job.data.names[places[i]]),
            image,
            labels[places[i]].item(),
            classes[likelier[i]].item(),
            float(scores[i]),
        )
        for i, image in zip(order[:_SHOWN], gathered(parts.train.images, order[:_SHOWN]), strict=True)
    ]
    ends = [posterior.best_C, *([posterior.C] if np.isfinite(posterior.C) else [])]
    evidence = {
        C: posterior.log_evidence(C) for C in np.geomspace(min(ends) / 5, max(ends) * 10, 60).tolist()
    }
    return Inspection(
        str(folder),
        len(places),
        top.values.tolist(),
        top.trace,
        size,
        scored_on,
        curves,
        posterior.C,
        posterior.best_C,
        evidence,
        places[order].tolist(),
        int((scores > 0).sum()),
        shown,
    )
