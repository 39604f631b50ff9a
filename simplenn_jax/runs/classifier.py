"""A trained network, with the preprocessing and labels that it needs to take a user's raw images."""

import dataclasses
import hashlib
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from simplenn_jax.base.compiling import call, fixed_numerics, target
from simplenn_jax.base.errors import InputError, check_int, naming
from simplenn_jax.base.trees import PyTree, by_path, dtype_of, replaced
from simplenn_jax.data.dataset import Dataset, required_labels
from simplenn_jax.data.images import check_dim, clean_images
from simplenn_jax.data.labels import class_indices
from simplenn_jax.data.limits import check_room
from simplenn_jax.data.preprocessing import Preprocessing
from simplenn_jax.models.network.description import build, describe
from simplenn_jax.models.network.network import Network, param_shapes
from simplenn_jax.objective.chunks import Chunk, over_chunks
from simplenn_jax.objective.examples import Examples, Scaling, distribute
from simplenn_jax.objective.execution import execution_for, replicate
from simplenn_jax.objective.objective import Objective, preparation
from simplenn_jax.objective.values import predicted
from simplenn_jax.runs.folder.files import MODEL, check_has_model
from simplenn_jax.runs.formats import matlab_model
from simplenn_jax.runs.formats.storage import pack, unpack, write_atomically

# Images go to the devices this many chunks at a time, so working memory does not grow with their number.
_CHUNKS_A_CALL = 16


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


def scores_in_chunks(
    net: Network,
    params: PyTree,
    images: np.ndarray,
    preprocessing: Preprocessing | None,
    chunk: int | None = None,
    mirror: bool = False,
) -> np.ndarray:
    """The outputs (n, classes) before any softmax, on this process's devices."""
    objective, dtype = Objective(net, mirror=mirror), dtype_of(params)
    execution = execution_for(net, chunk, tuple(jax.local_devices()))
    unit = execution.mesh.size * execution.chunk
    block = unit * (_CHUNKS_A_CALL if len(images) > 4 * unit else 1)
    result = np.empty((len(images), net.outputs), dtype)
    with jax.enable_x64(dtype == np.float64):
        prepared = call(_prepared, objective, replicate(execution.mesh, params))
        for start in range(0, len(images), block):
            part = images.take(np.arange(start, start + block), axis=0, mode="clip")
            data = distribute(execution, part, np.zeros(block, np.int32), scaling_of(preprocessing, dtype))
            z = np.asarray(call(_outputs, objective, prepared, data)).reshape(block, -1)
            result[start : start + block] = z[: len(images) - start]
    return result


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
        loss: What it was trained with. Under "mse" its probabilities are not calibrated.
        reading: The pixel order and LIBSVM index base of the training file, as defaults for other files.
        result: For a model that `train` returned, the content of result.json.
        history: Likewise, of metrics.jsonl.
        mirror: Whether its scores are the mean of those for an image and for its mirror image.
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

    def scores(self, images: Any) -> np.ndarray:
        """The network's outputs (n, classes), before any softmax."""
        dim = check_dim(self.net.input_shape)
        x = images.images if isinstance(images, Dataset) else images
        if np.shape(x) in (dim, dim[:2] if dim[2] == 1 else dim):
            x = np.reshape(x, (1, *dim))
        x = clean_images(x, dim, self.reading.get("pixel_order", "row"))
        if self.preprocessing is not None:
            self.preprocessing.check(x, "given")
        return scores_in_chunks(self.net, self.params, x, self.preprocessing, mirror=self.mirror)

    def predict(self, images: Any) -> np.ndarray:
        """The user's own label for each image."""
        return self.labels[self.scores(images).argmax(1)]

    def predict_proba(self, images: Any) -> np.ndarray:
        """The softmax of the scores, in the order of `labels`."""
        return softmax(self.scores(images))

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
            header |= {"scale": self.preprocessing.scale, "peak": self.preprocessing.peak}
        write_atomically(
            path, pack("model", arrays, header | {"reading": self.reading, "mirror": self.mirror})
        )

    def export(self, platforms: tuple[str, ...] = ("cpu", "cuda", "tpu")) -> jax.export.Exported:
        """Raw NHWC images, any number, in the weights' dtype, to probabilities. It needs only JAX to run."""
        dtype = dtype_of(self.params)
        scaling = scaling_of(self.preprocessing, dtype)

        def probabilities(images: Array) -> Array:
            x = images if scaling is None else images / scaling.scale - scaling.mean[None]
            return jax.nn.softmax(
                predicted(Objective(self.net, mirror=self.mirror), self.net.prepare(self.params), x)
            )

        with jax.enable_x64(dtype == np.float64), fixed_numerics(), target("portable"):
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
        Preprocessing(header["scale"], arrays["mean"], header["peak"]) if "mean" in arrays else None
    )
    return Model(
        net,
        replaced(param_shapes(net), leaves),
        labels,
        preprocessing,
        header["loss"],
        header["reading"],
        mirror=header.get("mirror", False),
    )


def load_model(path: str | os.PathLike[str]) -> Model:
    """Open a saved model, the model of a run folder, or one of simpleNN's .mat models."""
    file = Path(path)
    if file.is_dir():
        check_has_model(file)
        file /= MODEL
    with naming(file):
        check_room([file.stat().st_size], 1, "the model")
        if file.suffix.lower() == ".mat":
            return Model(*matlab_model.load(file))
        try:
            return _from_bytes(file.read_bytes())
        except KeyError as error:
            raise InputError(f"it is not a whole model: {error} is missing") from None
