"""What held-out images and the curvature tell about a finished run."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from simplenn_jax.base.compiling import call
from simplenn_jax.base.mapped import gathered
from simplenn_jax.config.config import Config
from simplenn_jax.curvature.laplace import posterior_over
from simplenn_jax.curvature.spectrum import spectrum_over
from simplenn_jax.data.dataset import Dataset, required_labels, some_rows
from simplenn_jax.data.kinds import CLASSIFICATION
from simplenn_jax.models.network.freezing import back, head_place
from simplenn_jax.objective.examples import evenly
from simplenn_jax.reports.held_out import Report, report_of
from simplenn_jax.runs.stages.resolve import resolve
from simplenn_jax.runs.stages.resume import resumed
from simplenn_jax.store.files import RESULT, read_if_there
from simplenn_jax.store.held_out import HeldOut, read_held_out
from simplenn_jax.store.record import recorded_run
from simplenn_jax.tasks.calibration import Reliability, reliability
from simplenn_jax.tasks.estimate import in_words
from simplenn_jax.tasks.task import Metric
from simplenn_jax.trained.features import features_of, scores_of
from simplenn_jax.trained.inputs import Inputs
from simplenn_jax.trained.model import Model, load_model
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


class Suspects(NamedTuple):
    order: list[int]
    doubted: int  # The images whose label another one leads.
    shown: list[Suspect]


@dataclasses.dataclass(frozen=True)
class Inspection:
    """`reliabilities` are of the plain softmax and, if the model is calibrated, of its own probabilities.

    Those and the suspects are for a model with one class for each image.
    """

    run: str
    instances: int
    eigenvalues: list[float]
    trace: float
    sampled: int
    scored_on: str
    reliabilities: dict[str, Reliability]
    best_C: float | None  # None without a regulariser.
    suspects: Suspects | None
    estimate: str | None  # In words.
    metrics: tuple[Metric, ...]
    held_out: Report | None

    @property
    def summary(self) -> dict[str, Any]:
        """What `simplenn inspect --json` prints."""
        errors = [curve.error for curve in self.reliabilities.values()]
        return {
            "eigenvalues": self.eigenvalues,
            "trace": self.trace,
            "calibration_error": errors[-1] if errors else None,
            "calibration_part": self.scored_on,
            "best_C": self.best_C,
            "suspects": self.suspects and self.suspects.order,
            "held_out": self.held_out and self.held_out.summary,
        }


def _scored(config: Config, model: Model, part: Dataset, title: str) -> HeldOut:
    rows = some_rows(len(part), _MOST_SCORED)
    part = part if len(rows) == len(part) else part[rows]
    z = scores_of(config, model, model.as_trained(part))
    return HeldOut(z, model.meaning.targets(part, title), rows, f"the {title} data")


def _held_out(folder: Path, model: Model, inputs: Inputs, scored: HeldOut) -> Report | None:
    """Of the estimate's images; or else of the test or validation part, which is then what was `scored`."""
    own = inputs.val or inputs.train, inputs.places if inputs.val is None else inputs.val_places
    if held := read_held_out(folder):
        return report_of(model, held, *own)
    part, places = (inputs.test, np.arange(len(inputs.test))) if inputs.test else own
    is_new = ~model.copies(model.as_trained(part))[scored.rows]
    if part is inputs.train or not is_new.any():
        return None
    return report_of(
        model,
        HeldOut(scored.z[is_new], scored.targets[is_new], scored.rows[is_new], scored.method),
        part,
        places,
    )


def _suspects(config: Config, model: Model, inputs: Inputs) -> Suspects:
    data, places, labels = inputs.train, inputs.places, required_labels(inputs.train)
    if config.transfer.exact_head:  # Only the head has seen the labels, and its features are at hand.
        place = head_place(model.net)
        features = features_of(config, model, place, model.as_trained(data))
        model = Model(back(model.net, place), model.params[place:], model.labels)
        data = Dataset(features, labels, source={})
    scores, likelier = model.suspicion(data, config.learning.C)
    classes, order = np.unique(labels), np.argsort(-scores, kind="stable")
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
    return Suspects(places[order].tolist(), int((scores > 0).sum()), shown)


def inspect_run(folder: Path, flags: Mapping[str, str], tell: Callable[[str], None]) -> Inspection:
    """`flags` give the new places of data that has moved. `tell` hears of each stage."""
    config, inputs = resumed(flags, recorded_run(folder))
    model, key = load_model(folder), jax.random.key(0)
    places, has_classes = inputs.places, model.task == CLASSIFICATION

    with numerics_of(config):
        tell(f"[1/4] the Kronecker factors of {len(places)} images")
        loop = resolve(
            config.with_flags(devices=min(config.hardware.devices, jax.device_count())), inputs
        ).loop
        objective = dataclasses.replace(loop.objective, bfloat16=False)
        params = loop.replicated(tuple(model.params[-len(loop.params) :]))
        best_C = None
        if math.isfinite(objective.C or math.inf):
            best_C = posterior_over(objective, params, loop.data, key, structure="kronecker").best_C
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
    with numerics_of(config):
        tell(f"[3/4] the outputs, on the {scored_on} data")
        found, curves = _scored(config, model, scored, scored_on), {}
        if has_classes:
            curves["plain softmax"] = reliability(model.meaning.probabilities(found.z, None), found.targets)
            tell("[4/4] the suspect labels")
        if has_classes and model.calibration:
            curves["calibrated"] = reliability(model.probabilities(found.z), found.targets)
        suspects = _suspects(config, model, inputs) if has_classes else None
    estimate, metrics = (read_if_there(folder, RESULT) or {}).get("estimate"), model.meaning.metrics
    return Inspection(
        str(folder),
        len(places),
        top.values.tolist(),
        top.trace,
        size,
        scored_on,
        curves,
        best_C,
        suspects,
        estimate and in_words(estimate, metrics[0]),
        metrics,
        _held_out(folder, model, inputs, found),
    )
