"""What the curvature tells about a finished run."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from simplenn_jax.base.compiling import call
from simplenn_jax.base.mapped import gathered
from simplenn_jax.curvature.laplace import posterior_over
from simplenn_jax.curvature.spectrum import spectrum_over
from simplenn_jax.data.dataset import Dataset, required_labels, some_rows
from simplenn_jax.data.labels import class_indices
from simplenn_jax.objective.examples import evenly
from simplenn_jax.runs.stages.resolve import resolve
from simplenn_jax.runs.stages.resume import resumed
from simplenn_jax.store.record import recorded_run
from simplenn_jax.tasks.calibration import Reliability, reliability
from simplenn_jax.trained.model import load_model
from simplenn_jax.training.build import numerics_of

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
    best_C: float
    order: list[int]
    doubted: int  # The images whose label another one leads.
    shown: list[Suspect]

    @property
    def summary(self) -> dict[str, Any]:
        """What `simplenn inspect --json` prints."""
        error = list(self.reliabilities.values())[-1].error
        figures = {"eigenvalues": self.eigenvalues, "trace": self.trace, "calibration_error": error}
        return figures | {"calibration_part": self.scored_on, "best_C": self.best_C, "suspects": self.order}


def inspect_run(folder: Path, flags: Mapping[str, str], tell: Callable[[str], None]) -> Inspection:
    """`flags` give the new places of data that has moved. `tell` hears of each stage."""
    config, inputs = resumed(flags, recorded_run(folder))
    model, key = load_model(folder), jax.random.key(0)
    labels, places = required_labels(inputs.train), inputs.places

    with numerics_of(config):
        tell(f"[1/4] the Kronecker factors of {len(places)} images")
        loop = resolve(
            config.with_flags(devices=min(config.hardware.devices, jax.device_count())), inputs
        ).loop
        objective = dataclasses.replace(loop.objective, bfloat16=False)
        params = loop.replicated(tuple(model.params[-len(loop.params) :]))
        posterior = posterior_over(objective, params, loop.data, key, structure="kronecker")
        size = min(int(np.clip(len(places) // _ONE_IN, *_SAMPLE_BOUNDS)), len(places))
        tell(f"[2/4] the spectrum, on {size} of them")
        sample = loop.data if size == len(places) else call(lambda data: evenly(data, size), loop.data)
        weights = sum(leaf.size for leaf in jax.tree.leaves(params))
        top = spectrum_over(objective, params, sample, min(_VALUES, weights), key, _TOLERANCE, _PROBES)
    del loop, sample

    named: dict[str, Dataset | None] = {
        "test": inputs.test,
        "validation": inputs.val,
        "training": inputs.train,
    }
    scored_on, scored = next((name, part) for name, part in named.items() if part is not None)
    tell(f"[3/4] the probabilities, on the {scored_on} data")
    scored = scored if len(scored) <= _MOST_SCORED else scored[some_rows(len(scored), _MOST_SCORED)]
    z, indices = model.scores(scored), class_indices(required_labels(scored), model.labels, scored_on)
    curves = {"plain softmax": reliability(model.meaning.probabilities(z, None), indices)}
    curves |= {"calibrated": reliability(model.probabilities(z), indices)} if model.calibration else {}

    tell("[4/4] the suspect labels")
    (scores, likelier), classes = model.suspicion(inputs.train, config.learning.C), np.unique(labels)
    order = np.argsort(-scores, kind="stable")
    shown = [
        Suspect(
            int(places[i]),
            None if inputs.train.names is None else str(inputs.train.names[i]),
            image,
            labels[i].item(),
            classes[likelier[i]].item(),
            float(scores[i]),
        )
        for i, image in zip(order[:_SHOWN], gathered(inputs.train.images, order[:_SHOWN]), strict=True)
    ]
    return Inspection(
        str(folder),
        len(places),
        top.values.tolist(),
        top.trace,
        size,
        scored_on,
        curves,
        posterior.best_C,
        places[order].tolist(),
        int((scores > 0).sum()),
        shown,
    )
