"""A trained network, with the preprocessing and labels that it needs to take a user's raw images."""

import dataclasses
import functools
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from simplenn_jax.base.backend import Backend, tracing_for
from simplenn_jax.base.compiling import executable
from simplenn_jax.base.errors import InputError, check_int, check_real, naming
from simplenn_jax.base.trees import PyTree, by_path, dtype_of, replaced
from simplenn_jax.config.options import for_json
from simplenn_jax.data.dataset import Dataset, required_labels
from simplenn_jax.data.images import check_dim, clean_images
from simplenn_jax.data.labels import class_indices, classes_of
from simplenn_jax.data.limits import check_room
from simplenn_jax.data.preprocessing import Preprocessing
from simplenn_jax.data.readers.raw import Like
from simplenn_jax.data.resizing import resized
from simplenn_jax.models.network.description import build, describe
from simplenn_jax.models.network.network import Network, param_shapes
from simplenn_jax.objective.chunks import Chunk, over_chunks
from simplenn_jax.objective.examples import Examples, Scaling
from simplenn_jax.objective.execution import execution_for, replicate
from simplenn_jax.objective.objective import Objective, preparation
from simplenn_jax.objective.rows import by_blocks
from simplenn_jax.objective.values import predicted
from simplenn_jax.store.files import CONFIG, MODEL, check_has_model, read_if_there
from simplenn_jax.store.storage import pack, unpack, write_atomically
from simplenn_jax.tasks.calibration import Calibration
from simplenn_jax.trained import matlab_model
from simplenn_jax.trained.suspects import Suspicion, suspicion


def params_sha256(params: PyTree) -> str:
    return hashlib.sha256(
        b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(params))
    ).hexdigest()


def scaling_of(preprocessing: Preprocessing | None, dtype: Any) -> Scaling | None:
    return preprocessing and Scaling(np.asarray(preprocessing.scale, dtype), preprocessing.mean.astype(dtype))


def _prepared(objective: Objective, params: PyTree) -> PyTree:
    return preparation(objective)(params)


def _outputs(objective: Objective, prepared: PyTree, data: Examples) -> Array:
    def work(prepared: PyTree, chunk: Chunk) -> tuple[None, Array]:
        return None, predicted(objective, prepared, chunk.x)

    return over_chunks(objective, work, prepared, data)[1]


def outputs_in_blocks(
    net: Network,
    params: PyTree,
    images: np.ndarray,
    preprocessing: Preprocessing | None,
    chunk: int | None = None,
    compiling: list[float] | None = None,
    **options: Any,
) -> Iterator[np.ndarray]:
    """The outputs before any softmax, on this process's devices. `options` are those of `Objective`.

    The seconds that go on compiling are added to `compiling`.
    """
    objective, dtype = Objective(net, **options), dtype_of(params)
    execution = execution_for(net, chunk, tuple(jax.local_devices()))

    def run(function: Callable[..., Any], *arguments: Any) -> Any:
        began, program = time.perf_counter(), executable(function, *arguments)
        (compiling if compiling is not None else []).append(time.perf_counter() - began)
        return program(*arguments)

    bar = tqdm(
        desc="running the network", total=len(images), unit=" images", disable=None, delay=3, leave=False
    )
    with bar, jax.enable_x64(dtype == np.float64):
        outputs = functools.partial(
            run, _outputs, objective, run(_prepared, objective, replicate(execution.mesh, params))
        )
        for z in by_blocks(outputs, execution, images, scaling_of(preprocessing, dtype)):
            bar.update(len(z))
            yield z


def scores_in_chunks(
    net: Network,
    params: PyTree,
    images: np.ndarray,
    preprocessing: Preprocessing | None,
    chunk: int | None = None,
    mirror: bool = False,
) -> np.ndarray:
    return np.concatenate(list(outputs_in_blocks(net, params, images, preprocessing, chunk, mirror=mirror)))


def softmax(z: np.ndarray) -> np.ndarray:
    import scipy.special  # Here, because it would add a quarter of a second to every start.

    return scipy.special.softmax(z, axis=1)


def top_k_accuracy(z: np.ndarray, indices: np.ndarray, k: int = 1) -> float:
    """The share of rows whose class is among the k largest scores. Ties go to the first class."""
    return float((np.argsort(-z, axis=1, kind="stable")[:, :k] == indices[:, None]).any(1).mean())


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

    @property
    def reading_of_new_data(self) -> dict[str, Any]:
        """`reading`, with what a model of format version 1 leaves unsaid."""
        deep = self.preprocessing is not None and (self.preprocessing.peak or 0) > 255
        like = Like("rows", check_dim(self.net.input_shape), 65535 if deep else 255)
        return {"dim": like.shape, "like": like} | self.reading

    def _images(self, images: Any) -> np.ndarray:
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

    def scores(self, images: Any) -> np.ndarray:
        """The network's outputs (n, classes), before any softmax."""
        return scores_in_chunks(
            self.net, self.params, self._images(images), self.preprocessing, mirror=self.mirror
        )

    def predict(self, images: Any) -> np.ndarray:
        """The user's own label for each image."""
        return self.labels[self.scores(images).argmax(1)]

    def predict_proba(self, images: Any) -> np.ndarray:
        """Each class's probability, in the order of `labels`."""
        return self.probabilities(self.scores(images))

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        return softmax(self.calibration.logits(scores) if self.calibration else scores)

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
            outputs_in_blocks, images=self._images(data), preprocessing=self.preprocessing
        )
        return suspicion(self.net, self.params, indices, C, outputs)

    def accuracy(self, data: Dataset, top_k: int = 1) -> float:
        """The share of images whose label is among the `top_k` most likely."""
        check_int("top_k", top_k)
        return top_k_accuracy(
            self.scores(data), class_indices(required_labels(data), self.labels, "test"), top_k
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file; or, for a name that ends in .mat, simpleNN's form."""
        if Path(path).suffix.lower() == ".mat":
            if self.mirror:
                raise InputError("simpleNN cannot predict from mirror images too; train without --mirror")
            write_atomically(path, matlab_model.dump(self.net, self.params, self.labels, self.preprocessing))
            return
        arrays = by_path({"params": self.net.with_own_paths(self.params)})
        header = {"network": describe(self.net), "labels": self.labels.tolist(), "loss": self.loss}
        if self.preprocessing is not None:
            arrays["mean"] = self.preprocessing.mean
            header |= {name: getattr(self.preprocessing, name) for name in ("scale", "peak", "low")}
        write_atomically(
            path,
            pack(
                "model",
                arrays,
                header
                | {
                    "reading": self.reading,
                    "mirror": self.mirror,
                    "pretrained": self.pretrained,
                    "calibration": self.calibration,
                    "C": for_json(self.C),
                },
            ),
        )

    def export(self, platforms: tuple[str, ...] = ("cpu", "cuda", "tpu")) -> jax.export.Exported:
        """Raw NHWC images, any number, in the weights' dtype, to probabilities. It needs only JAX to run."""
        dtype = dtype_of(self.params)
        scaling = scaling_of(self.preprocessing, dtype)

        def probabilities(images: Array) -> Array:
            x = images if scaling is None else images / scaling.scale - scaling.mean[None]
            z = predicted(Objective(self.net, mirror=self.mirror), self.net.prepare(self.params), x)
            return jax.nn.softmax(self.calibration.logits(z) if self.calibration else z)

        with jax.enable_x64(dtype == np.float64), tracing_for(Backend("portable")):
            images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *self.net.input_shape), dtype)
            return jax.export.export(jax.jit(probabilities), platforms=platforms)(images)


def _from_bytes(content: bytes) -> Model:
    arrays, header = unpack("model", content)
    net, labels = build(header["network"]), np.array(header["labels"])
    shapes = by_path(param_shapes(net))
    # Version 1 numbered the weights in the order of their leaves.
    names = range(len(shapes)) if header["format_version"] == 1 else shapes
    leaves = {path: arrays[f"params.{name}"] for path, name in zip(shapes, names, strict=True)}
    if any(leaves[path].shape != shape.shape for path, shape in shapes.items()) or len(labels) != net.outputs:
        raise InputError("its weights or labels do not fit its network")
    preprocessing = (
        Preprocessing(header["scale"], arrays["mean"], header["peak"], header.get("low"))
        if "mean" in arrays
        else None
    )
    return Model(
        net,
        replaced(param_shapes(net), leaves),
        labels,
        preprocessing,
        header["loss"],
        header["reading"],
        mirror=header.get("mirror", False),
        pretrained=header.get("pretrained"),
        calibration=header.get("calibration") and Calibration(*header["calibration"]),
        C=header.get("C") and float(header["C"]),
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
            return _from_bytes(file.read_bytes())
        except KeyError as error:
            raise InputError(f"it is not a whole model: {error} is missing") from None
