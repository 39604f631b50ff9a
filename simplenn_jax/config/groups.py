"""A run's options, apart from its solver's. `--help` shows them in these groups."""

import dataclasses
from collections.abc import Callable
from typing import Any

from simplenn_jax.base.errors import InputError, check_choice, check_int, check_real
from simplenn_jax.base.sizes import parse_size
from simplenn_jax.config.options import SHAPE, SIZE, TEXTS, option
from simplenn_jax.config.solvers import as_solver


def _if_given(check: Callable[..., None], name: str, value: Any, *bounds: Any) -> None:
    if value is not None:
        check(name, value, *bounds)


@dataclasses.dataclass(frozen=True)
class Sources:
    """From Python, each may also be the `Dataset`, `Network` or `Model` itself."""

    data: Any = option(None, "The training data.", kind=str)
    val: Any = option(
        None, "Validation data, a share of DATA such as 0.1, or none.", kind=str, shown="DATA's own, if any"
    )
    test: Any = option(None, "Test data.", kind=str, shown="DATA's own, if any")
    net: Any = option(
        None, "A preset such as Swift2 or VGG11, or a .toml or .config file.", kind=str, shown="CNN_4layers"
    )
    init: Any = option(None, "Start from this saved model (.safetensors, or simpleNN's .mat).", kind=str)


@dataclasses.dataclass(frozen=True)
class Limits:
    time_max: float | None = option(None, "Stop after this many seconds of training.")
    iter_max: int | None = option(
        None, "The most iterations, for newton and levenberg-marquardt.", shown="100"
    )
    epoch_max: int | None = option(None, "The most epochs.", shown="30 for fast-newton, 500 for sgd and adam")
    step_max: int | None = option(None, "Stop after this many steps, also within an epoch.")
    patience: int | None = option(None, "Stop after this many records with no better validation.")
    keep: str = option(
        "last",
        "The model to keep: best on --val; last, unless an earlier one is better beyond chance; or gain, "
        "which is last, unless the first weights validate as well.",
    )

    def __post_init__(self) -> None:
        _if_given(check_real, "time_max", self.time_max, "(0, inf]")
        for limit in (self.iter_max, self.epoch_max):
            _if_given(check_int, "the number of iterations or epochs", limit, 0)
        _if_given(check_int, "step_max", self.step_max, 0)
        _if_given(check_int, "patience", self.patience)
        check_choice("keep", self.keep, ("last", "best", "gain"))


@dataclasses.dataclass(frozen=True)
class Learning:
    solver: Any = option("newton", "newton, fast-newton, levenberg-marquardt, sgd or adam.", kind=str)
    task: str | None = option(
        None, "classification, multilabel or regression.", shown="the one that the labels allow"
    )
    loss: str = option("mse", "mse or cross-entropy.")
    C: float | None = option(
        None, "The regulariser is |weights|^2 / (2 C l); inf drops it.", shown="500 / l, and at least 0.01"
    )
    smoothing: float = option(0.0, "Label smoothing: the share of a label that is spread over all classes.")
    balance: bool = option(False, "Weight each class equally, however many images it has.")
    calibrate: bool = option(
        False, "Make the probabilities mean what they say. Without --val it may train twice."
    )
    estimate: bool = option(
        False, "Tell how well the model will do on new images. Without --val it may train twice."
    )
    group: int = option(32, "Images that share statistics in batch normalisation.")
    seed: int = option(0, "The source of all randomness.")
    split_seed: int | None = option(None, "The seed that picks a share for --val.", shown="--seed")

    def __post_init__(self) -> None:
        object.__setattr__(self, "solver", as_solver(self.solver))
        check_choice("loss", self.loss, ("mse", "cross-entropy"))
        _if_given(check_real, "C", self.C, "(0, inf]")
        check_real("smoothing", self.smoothing, "[0, 1)")
        check_int("group", self.group, least=2)
        check_int("seed", self.seed, least=0)
        _if_given(check_int, "split_seed", self.split_seed, 0)


@dataclasses.dataclass(frozen=True)
class Transfer:
    pretrained: str | None = option(
        None,
        "Start from this network: a folder, or a name on the Hugging Face hub such as facebook/dinov2-small.",
    )
    freeze: str | int = option(0, "Hold this many of the first weighted layers, or all but the head.")
    new_head: bool = option(False, "With --init, replace the last layer, and forget the model's classes.")
    anchor: bool = option(
        False, "With --init, pull toward its weights and move them with care, as --pretrained does."
    )
    exact_head: bool = option(
        False, "With --freeze all, solve the head exactly under mse, and choose C by leaving images out."
    )

    @property
    def is_anchored(self) -> bool:
        return self.anchor or self.pretrained is not None

    def __post_init__(self) -> None:
        if self.pretrained is not None:
            object.__setattr__(self, "pretrained", str(self.pretrained))
        freeze = str(self.freeze).strip().lower()
        if freeze != "all" and not freeze.isdecimal():
            raise InputError(f"freeze must be all or a whole number from 0, not {self.freeze!r}")
        object.__setattr__(self, "freeze", freeze if freeze == "all" else int(freeze))


@dataclasses.dataclass(frozen=True)
class Images:
    resize: tuple[int, int] | None = option(None, "Bring each image to these rows and columns.", kind=SIZE)
    crop: bool | None = option(
        None, "Resize by cutting out the centre, and not by stretching.", shown="on if you give --resize"
    )
    scale: float | None = option(None, "Divide pixels by this.", shown="255 for 8-bit images")
    channel_mean: bool = option(False, "Subtract each channel's mean, and not the mean image.")
    flip: bool = option(False, "Augment: mirror half the images.")
    alternate: bool = option(False, "With --flip, mirror each image in every other epoch. Not for newton.")
    shift: int = option(0, "Augment: move each image by up to this many pixels.")
    reflect: bool = option(False, "Fill the gap that a shift leaves with the image's reflection, not zeros.")
    mirror: bool = option(
        False, "Predict from both an image and its mirror image, which takes twice as long."
    )

    def __post_init__(self) -> None:
        if self.resize is not None:
            if not isinstance(self.resize, tuple | list) or len(self.resize) != 2:
                raise InputError(f"resize must be rows and columns, such as (64, 64), not {self.resize!r}")
            for side in self.resize:
                check_int("each size in resize", side)
            object.__setattr__(self, "resize", tuple(map(int, self.resize)))
        _if_given(check_real, "scale", self.scale, "(0, inf)")
        check_int("shift", self.shift, least=0)


@dataclasses.dataclass(frozen=True)
class Reading:
    """Each is an argument of `load_dataset`."""

    dim: tuple[int, int, int] | None = option(None, "Rows, columns and channels of an image.", kind=SHAPE)
    pixel_order: str | None = option(None, "row or column: how each channel plane is stored.", shown="row")
    x_key: str | None = option(None, "The array of images, where a file has several.")
    y_key: str | None = option(None, "The array of labels; for .npy and IDX, their file.")
    table: str | None = option(None, "The table to read beside image files; or none, for the folders alone.")
    file_column: str | None = option(
        None, "A table's column of files: its name, number from 0, first or last."
    )
    label_column: Any = option(None, "Likewise, its labels. Repeat it for several columns.", kind=TEXTS)
    split_column: str | None = option(None, "Likewise, its parts, such as train and test; or none.")
    split_by: str | None = option(
        None,
        "Likewise, its groups, which every split keeps together; or none.",
        shown="one named like patient",
    )
    index_base: int | None = option(None, "The first index of LIBSVM text, 0 or 1.")


@dataclasses.dataclass(frozen=True)
class Hardware:
    devices: int | Any = option(
        None, "Devices to use.", shown="every accelerator, or one CPU device per core"
    )
    memory: str | int | None = option(None, "A budget such as 2GB.", shown="what is free")
    chunk: int | None = option(
        None, "The chunk size. For a solver without mini-batches, --bsize sets it too."
    )
    kernels: str = option("auto", "compiled, xla, or auto for the compiled kernels wherever they can run.")
    float64: bool = option(False, "Compute in float64.")
    bfloat16: bool = option(False, "Multiply in bfloat16, with weights and sums in float32.")
    fast_math: bool = option(
        False, "On an accelerator, allow less precise products, and kernels whose bits differ between runs."
    )
    stream: bool = option(
        False, "Leave the images on the host or its disk, even if they fit the devices' memory."
    )
    low_memory: bool = option(
        False, "On CPU, take slower matrix products that leave no backlog, even if it fits."
    )
    f_sample: int | None = option(None, "Estimate each epoch's f from this many images.", shown="all")

    def __post_init__(self) -> None:
        if not isinstance(self.devices, tuple):
            _if_given(check_int, "devices", self.devices)
        if self.memory is not None:
            parse_size(self.memory)
        _if_given(check_int, "the chunk size (bsize)", self.chunk)
        if self.float64 and self.bfloat16:
            raise InputError("--bfloat16 and --float64 exclude each other")
        check_choice("kernels", self.kernels, ("auto", "compiled", "xla"))
        _if_given(check_int, "f_sample", self.f_sample)

    @property
    def dtype(self) -> str:
        return "float64" if self.float64 else "float32"
