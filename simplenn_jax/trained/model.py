"""A trained network, with the preprocessing and labels that it needs to take a user's raw images."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from simplenn_jax.base.backend import Backend, tracing_for
from simplenn_jax.base.errors import InputError, check_int, check_real, naming
from simplenn_jax.base.trees import PyTree, by_path, dtype_of, replaced
from simplenn_jax.base.written import Kind
from simplenn_jax.config.options import for_json
from simplenn_jax.data.copies import digests_of
from simplenn_jax.data.dataset import Dataset, required_labels
from simplenn_jax.data.images import check_dim, clean_images
from simplenn_jax.data.labels import classes_of
from simplenn_jax.data.limits import check_room
from simplenn_jax.data.preprocessing import Preprocessing
from simplenn_jax.data.readers.raw import Like
from simplenn_jax.data.resizing import resized
from simplenn_jax.models.network.description import build, describe
from simplenn_jax.models.network.network import Network, param_shapes
from simplenn_jax.objective.objective import Objective
from simplenn_jax.objective.values import predicted
from simplenn_jax.store import migrations
from simplenn_jax.store.files import CONFIG, MODEL, check_has_model, read_if_there
from simplenn_jax.store.storage import pack, unpack, write_atomically
from simplenn_jax.tasks.calibration import Calibration
from simplenn_jax.tasks.classification import top_k_hits
from simplenn_jax.tasks.task import Task, task_named
from simplenn_jax.trained import matlab_model
from simplenn_jax.trained.outputs import outputs_in_blocks, scaling_of
from simplenn_jax.trained.suspects import Suspicion, suspicion

_PLAIN_FIELDS = ("task", "loss", "reading", "mirror", "pretrained")


def params_sha256(params: PyTree) -> str:
    return hashlib.sha256(
        b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(params))
    ).hexdigest()


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """Methods take raw images: an NHWC array, one image, or a `Dataset`.

    Attributes:
        labels: The user's label for each output.
        preprocessing: None for simpleNN's own models, which take images as the network sees them.
        loss: What it was trained with.
        reading: The arguments of `load_dataset` that read other files as the training data was read.
        result: For a model that `train` returned, the content of result.json.
        history: Likewise, of metrics.jsonl.
        mirror: Whether its scores are the mean of those for an image and for its mirror image.
        pretrained: The name, revision and SHA-256 of the published weights that it comes from.
        calibration: The map from scores to probabilities that `calibrate` fitted; None for the plain softmax.
        C: What it was trained with, where that is known.
        task: The name of what its outputs mean.
        seen: 64 bits of the SHA-256 of each training image, by which it knows their copies.
    """

    net: Network
    params: PyTree = dataclasses.field(repr=False)
    labels: np.ndarray
    preprocessing: Preprocessing | None = dataclasses.field(default=None, repr=False)
    loss: str = "mse"
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)
    result: dict[str, Any] = dataclasses.field(default_factory=dict)
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list, repr=False)
    mirror: bool = False
    pretrained: dict[str, Any] | None = None
    calibration: Calibration | None = None
    C: float | None = None
    task: str = "classification"
    seen: np.ndarray | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", np.asarray(self.labels))

    @property
    def meaning(self) -> Task:
        return task_named(self.task)(self.labels)

    @property
    def reading_of_new_data(self) -> dict[str, Any]:
        """`reading`, with what a model from simpleNN or from bare arrays leaves unsaid."""
        deep = self.preprocessing is not None and (self.preprocessing.peak or 0) > 255
        like = Like("rows", check_dim(self.net.input_shape), 65535 if deep else 255)
        return {"dim": like.shape, "like": like} | self.reading

    def as_trained(self, images: Any) -> np.ndarray:
        """Raw NHWC images of the size and on the scale of the training images."""
        dim, order = check_dim(self.net.input_shape), self.reading.get("pixel_order", "row")
        x = images.images if isinstance(images, Dataset) else images
        shape, resizes = np.shape(x), bool(self.reading.get("resize"))
        if shape in (dim, dim[:2] if dim[2] == 1 else dim) or (resizes and shape[2:] == (3,)):  # One image.
            x = clean_images(np.reshape(x, (1, *shape[:2], -1)), check_dim((*shape, 1)[:3]))
        elif not resizes:
            x = clean_images(x, dim, order)
        elif not isinstance(images, Dataset):
            x = clean_images(x, self.reading.get("dim") if len(shape) == 2 else None, order)
        x = resized(x, dim, self.reading.get("crop", True))
        return self.preprocessing.on_its_scale(x, "given") if self.preprocessing else x

    def score_blocks(self, images: np.ndarray) -> Iterator[np.ndarray]:
        """`scores`, a few thousand rows at a time, for what `as_trained` gave."""
        return outputs_in_blocks(self.net, self.params, images, self.preprocessing, mirror=self.mirror)

    def copies(self, images: np.ndarray) -> np.ndarray:
        """Which of the images that `as_trained` gave are exact copies of training images."""
        return np.zeros(len(images), bool) if self.seen is None else np.isin(digests_of(images), self.seen)

    def scores(self, images: Any) -> np.ndarray:
        """The network's outputs (n, classes), before any softmax."""
        return np.concatenate(list(self.score_blocks(self.as_trained(images))))

    def predict(self, images: Any) -> np.ndarray:
        """The user's own label for each image."""
        decisions = map(self.meaning.decisions, self.score_blocks(self.as_trained(images)))
        return self.meaning.decoded(np.concatenate(list(decisions)))

    def predict_proba(self, images: Any) -> np.ndarray:
        """Each class's probability, in the order of `labels`."""
        return self.probabilities(self.scores(images))

    def probabilities(self, scores: Any) -> Any:
        return self.meaning.probabilities(scores, self.calibration)

    def suspects(self, data: Dataset, C: float | None = None) -> np.ndarray:
        """For each instance of `data`, how likely its label is wrong. Higher is more suspect.

        Above 0, the other instances speak for another class. `C` is for a model that does not know its own.
        """
        return self.suspicion(data, C).scores

    def suspicion(self, data: Dataset, C: float | None = None) -> Suspicion:
        """`suspects`, with each instance's likeliest other class, as a place among the sorted labels."""
        if not isinstance(data, Dataset):
            raise InputError(f"suspects needs a Dataset with labels, not {type(data).__name__}")
        if (C := self.C if C is None else C) is None:
            raise InputError("this model's file does not tell the C that it was trained with; pass C=")
        check_real("C", C, "(0, inf]")
        indices = np.searchsorted(classes_of(labels := required_labels(data)), labels)
        outputs = functools.partial(
            outputs_in_blocks, images=self.as_trained(data), preprocessing=self.preprocessing
        )
        return suspicion(self.net, self.params, indices, C, outputs)

    def accuracy(self, data: Dataset, top_k: int = 1) -> float:
        """The share of images whose label is among the `top_k` most likely."""
        check_int("top_k", top_k)
        targets = self.meaning.targets(required_labels(data), "test")
        return float(top_k_hits(self.scores(data), targets, top_k).mean())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file; or, for a name that ends in .mat, simpleNN's form."""
        if Path(path).suffix.lower() == ".mat":
            matlab_model.check_expressible(self.net, self.labels, self.mirror)
            write_atomically(path, matlab_model.dump(self.net, self.params, self.labels, self.preprocessing))
            return
        arrays = by_path({"params": self.net.with_own_paths(self.params), "seen": self.seen})
        header = {"network": describe(self.net), "labels": self.labels.tolist(), "C": for_json(self.C)}
        header |= {name: getattr(self, name) for name in (*_PLAIN_FIELDS, "calibration")}
        if self.preprocessing is not None:
            arrays["mean"] = self.preprocessing.mean
            header |= {name: getattr(self.preprocessing, name) for name in ("scale", "peak", "low")}
        write_atomically(path, pack("model", arrays, header))

    def export(self, platforms: tuple[str, ...] = ("cpu", "cuda", "tpu")) -> jax.export.Exported:
        """Raw NHWC images, any number, in the weights' dtype, to probabilities. JAX alone can run it."""
        dtype = dtype_of(self.params)
        scaling = scaling_of(self.preprocessing, dtype)

        def probabilities(images: Array) -> Array:
            x = images if scaling is None else images / scaling.scale - scaling.mean[None]
            z = predicted(Objective(self.net, mirror=self.mirror), self.net.prepare(self.params), x)
            return self.probabilities(z)

        with jax.enable_x64(dtype == np.float64), tracing_for(Backend("portable")):
            images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *self.net.input_shape), dtype)
            probabilities.__name__ = Kind.EXPORT.mark  # The name is the only text that an export keeps.
            return jax.export.export(jax.jit(probabilities), platforms=platforms)(images)


def _from_safetensors(file: Path) -> Model:
    arrays, header = unpack("model", file)
    net, labels = build(header["network"]), np.array(header["labels"])
    shapes = by_path(param_shapes(net))
    arrays, header = migrations.model(arrays, header, list(shapes))
    leaves = {path: arrays[f"params.{path}"] for path in shapes}
    if any(leaves[path].shape != shape.shape for path, shape in shapes.items()) or len(labels) != net.outputs:
        raise InputError("its weights or labels do not fit its network")
    preprocessing = None
    if "mean" in arrays:
        preprocessing = Preprocessing(header["scale"], arrays["mean"], header["peak"], header["low"])
    return Model(
        net,
        replaced(param_shapes(net), leaves),
        labels,
        preprocessing,
        calibration=header["calibration"] and Calibration(*header["calibration"]),
        C=header["C"] and float(header["C"]),
        seen=arrays.get("seen"),
        **{name: header[name] for name in _PLAIN_FIELDS},
    )


def load_model(path: str | os.PathLike[str]) -> Model:
    """Open a saved model, the model of a run folder, or one of simpleNN's .mat models."""
    file = Path(path)
    if file.is_dir():
        check_has_model(file)
        model, config = load_model(file / MODEL), read_if_there(file, CONFIG)
        return dataclasses.replace(model, C=float(config["settings"]["C"])) if config else model
    with naming(file):
        check_room([file.stat().st_size], 1, "the model")
        if file.suffix.lower() == ".mat":
            return Model(*matlab_model.load(file))
        try:
            return _from_safetensors(file)
        except KeyError as error:
            raise InputError(f"it is not a whole model: {error} is missing") from None
