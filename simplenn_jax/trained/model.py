"""A trained network, with the preprocessing and labels that it needs to take a user's raw images."""

import dataclasses
import functools
import hashlib
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from simplenn_jax.base.backend import Backend, tracing_for
from simplenn_jax.base.errors import InputError, check_int, check_real, naming
from simplenn_jax.base.trees import PyTree, by_path, count, dtype_of, replaced
from simplenn_jax.base.written import Kind
from simplenn_jax.config.options import for_json
from simplenn_jax.data.copies import digests_of
from simplenn_jax.data.dataset import Dataset, required_labels
from simplenn_jax.data.images import check_dim, clean_images
from simplenn_jax.data.kinds import CLASSIFICATION
from simplenn_jax.data.labels import classes_of
from simplenn_jax.data.limits import check_room
from simplenn_jax.data.paths import read_if_paths
from simplenn_jax.data.preprocessing import Preprocessing
from simplenn_jax.data.readers.raw import Like
from simplenn_jax.data.resizing import resized
from simplenn_jax.models.network import freezing
from simplenn_jax.models.network.description import build, describe
from simplenn_jax.models.network.network import Network, param_shapes
from simplenn_jax.objective.objective import Objective
from simplenn_jax.objective.values import predicted
from simplenn_jax.store import migrations
from simplenn_jax.store.files import CONFIG, MODEL, check_has_model, read_if_there
from simplenn_jax.store.repeats import with_repeats, without_repeats
from simplenn_jax.store.storage import pack, unpack, write_atomically
from simplenn_jax.tasks.calibration import Calibration
from simplenn_jax.tasks.classification import top_k_hits
from simplenn_jax.tasks.task import Task, Units, task_named
from simplenn_jax.trained import matlab_model
from simplenn_jax.trained.outputs import for_single_images, outputs_in_blocks, scaling_of
from simplenn_jax.trained.suspects import Suspicion, suspicion

_PLAIN_FIELDS = ("task", "loss", "reading", "mirror", "pretrained", "tuned")
# So few images run one at a time, because a block of them would be mostly padding.
_FEW = 4
_SHOWN_LABELS = 5
# Beside the models, so that they can be pickled.
_single_programs: weakref.WeakKeyDictionary["Model", Any] = weakref.WeakKeyDictionary()


def params_sha256(params: PyTree) -> str:
    return hashlib.sha256(
        b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(params))
    ).hexdigest()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Methods take raw images: an NHWC array, one image, a `Dataset`, a path, or a list of image files.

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
        units: For a regression, what its outputs stand for.
        tuned: Whether any layer before its head has learnt from those images.
    """

    net: Network
    params: PyTree
    labels: np.ndarray
    preprocessing: Preprocessing | None = None
    loss: str = "mse"
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)
    result: dict[str, Any] = dataclasses.field(default_factory=dict)
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    mirror: bool = False
    pretrained: dict[str, Any] | None = None
    calibration: Calibration | None = None
    C: float | None = None
    task: str = "classification"
    seen: np.ndarray | None = None
    units: Units | None = None
    tuned: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", np.asarray(self.labels))

    def __repr__(self) -> str:
        labels = ", ".join(map(repr, self.labels[:_SHOWN_LABELS].tolist()))
        labels += ", ..." * (len(self.labels) > _SHOWN_LABELS)
        shape = "x".join(map(str, self.net.input_shape))
        origin = f", from {self.pretrained['name']}" if self.pretrained else ""
        return f"Model({self.task} of {shape} images to [{labels}], {count(self.params):,} weights{origin})"

    @property
    def meaning(self) -> Task:
        return task_named(self.task)(self.labels, units=self.units)

    @property
    def reading_of_new_data(self) -> dict[str, Any]:
        """`reading`, with what a model from simpleNN or from bare arrays leaves unsaid."""
        deep = self.preprocessing is not None and (self.preprocessing.peak or 0) > 255
        like = Like("rows", check_dim(self.net.input_shape), 65535 if deep else 255)
        return {"dim": like.shape, "like": like} | self.reading

    def as_trained(self, images: Any) -> np.ndarray:
        """Raw NHWC images of the size and on the scale of the training images."""
        dim, order = check_dim(self.net.input_shape), self.reading.get("pixel_order", "row")
        images = read_if_paths(images, self.reading_of_new_data)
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
        if len(images) > _FEW:
            return outputs_in_blocks(self.net, self.params, images, self.preprocessing, mirror=self.mirror)
        if self not in _single_programs:
            _single_programs[self] = for_single_images(self.net, self.params, self.preprocessing, self.mirror)
        return map(_single_programs[self], images[:, None])

    def copies(self, images: np.ndarray) -> np.ndarray:
        """Which of the images that `as_trained` gave are exact copies of training images."""
        return np.zeros(len(images), bool) if self.seen is None else np.isin(digests_of(images), self.seen)

    def scores(self, images: Any) -> np.ndarray:
        """The network's outputs (n, outputs), before any softmax or change of units."""
        return np.concatenate(list(self.score_blocks(self.as_trained(images))))

    def predict(self, images: Any) -> np.ndarray:
        """For each image its class, its number or numbers, or a row of booleans in the order of `labels`."""
        return self.meaning.decoded(self.decisions(self.as_trained(images)))

    def decisions(self, images: np.ndarray) -> np.ndarray:
        """The task's own form of `predict`, for what `as_trained` gave."""
        return np.concatenate([self.meaning.decided(z, self.calibration) for z in self.score_blocks(images)])

    @functools.cached_property
    def _body(self) -> "Model":
        net, params = freezing.front(self.net, self.params, freezing.head_place(self.net))
        return Model(net, params, np.arange(net.outputs), self.preprocessing)

    def features(self, images: Any) -> np.ndarray:
        """What the last layer sees of each image, as (n, width). They serve as embeddings."""
        return np.concatenate(list(self._body.score_blocks(self.as_trained(images))))

    def predict_proba(self, images: Any) -> np.ndarray:
        """Each class's or tag's probability, in the order of `labels`."""
        return self.probabilities(self.scores(images))

    def probabilities(self, scores: Any) -> Any:
        return self.meaning.probabilities(scores, self.calibration)

    def _check_has_classes(self, use: str) -> None:
        if self.task != CLASSIFICATION:
            raise InputError(
                f"{use} needs a model with one class for each image, but its task is {self.task}"
            )

    def suspects(self, data: Dataset, C: float | None = None) -> np.ndarray:
        """For each instance of `data`, how likely its label is wrong. Higher is more suspect.

        Above 0, the other instances speak for another class. `C` is for a model that does not know its own.
        """
        return self.suspicion(data, C).scores

    def suspicion(self, data: Dataset, C: float | None = None) -> Suspicion:
        """`suspects`, with each instance's likeliest other class, as a place among the sorted labels."""
        self._check_has_classes("suspects")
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
        self._check_has_classes("accuracy")
        targets = self.meaning.targets(data, "test")
        return float(top_k_hits(self.scores(data), targets, top_k).mean())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file; or, for a name that ends in .onnx or .mat, ONNX or simpleNN's form."""
        write_atomically(path, self.writer_for(Path(path))())

    def writer_for(self, path: Path) -> Callable[[], bytes]:
        """It refuses at once what the format cannot hold."""
        if path.suffix.lower() == ".onnx":
            from simplenn_jax.trained import onnx_model

            onnx_model.check_expressible(self.net, self.task)
            return lambda: onnx_model.dump(self)
        if path.suffix.lower() == ".mat":
            self._check_has_classes("simpleNN")
            matlab_model.check_expressible(self.net, self.labels, self.mirror)
            return lambda: matlab_model.dump(self.net, self.params, self.labels, self.preprocessing)
        return self.packed

    def packed(self, beside: Mapping[str, np.ndarray] | None = None) -> bytes:
        """As safetensors. It leaves out the arrays that the run's model holds `beside` it."""
        arrays = by_path({"params": self.net.with_own_paths(self.params), "seen": self.seen})
        header = {"network": describe(self.net), "labels": self.labels.tolist(), "C": for_json(self.C)}
        header |= {name: getattr(self, name) for name in (*_PLAIN_FIELDS, "calibration", "units")}
        if self.preprocessing is not None:
            arrays["mean"] = self.preprocessing.mean
            header |= {name: getattr(self.preprocessing, name) for name in ("scale", "peak", "low")}
        if beside:
            arrays, header["repeats"] = without_repeats(arrays, by_path({"beside": beside}))
        return pack("model", arrays, header)

    def export(self, platforms: tuple[str, ...] = ("cpu", "cuda", "tpu")) -> jax.export.Exported:
        """Raw NHWC images, any number, in the weights' dtype, to probabilities or values. JAX runs it."""
        dtype = dtype_of(self.params)
        scaling = scaling_of(self.preprocessing, dtype)

        def probabilities(images: Array) -> Array:
            x = images if scaling is None else images / scaling.scale - scaling.mean[None]
            z = predicted(Objective(self.net, mirror=self.mirror), self.net.prepare(self.params), x)
            if self.units:
                return z * np.array([self.units.spread], dtype) + np.array([self.units.centre], dtype)
            return self.probabilities(z)

        with jax.enable_x64(dtype == np.float64), tracing_for(Backend("portable")):
            images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *self.net.input_shape), dtype)
            probabilities.__name__ = Kind.EXPORT.mark  # The name is the only text that an export keeps.
            return jax.export.export(jax.jit(probabilities), platforms=platforms)(images)


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _from_safetensors(file: Path) -> Model:
    arrays, header = unpack("model", file)
    if "repeats" in header:
        with naming(f"its frozen weights are in {MODEL} beside it"):
            beside, _ = unpack("model", file.with_name(MODEL))
        arrays = with_repeats(arrays, header["repeats"], by_path({"beside": beside}))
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
        calibration=header["calibration"] and Calibration(*map(_frozen, header["calibration"])),
        units=header["units"] and Units(*map(_frozen, header["units"])),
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
