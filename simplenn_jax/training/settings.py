"""Every setting of a run, as one frozen value. Each door makes it once, and `build_loop` takes it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from simplenn_jax.base.errors import InputError, check_choice, check_int, check_real, notice, warn
from simplenn_jax.base.sizes import parse_size
from simplenn_jax.config.options import Flag, flag_values, flags_declared, option, with_values
from simplenn_jax.data.resizing import check_size
from simplenn_jax.models.network.network import Network
from simplenn_jax.objective.augment import Augment
from simplenn_jax.objective.losses import LOSSES
from simplenn_jax.objective.objective import Objective
from simplenn_jax.solvers.solver import SOLVERS, Solver, as_solver


@dataclasses.dataclass(frozen=True)
class Settings:
    """A field made by `option` is a flag, a keyword of `train`, a key of a sweep and a recorded setting."""

    solver: Solver = option("newton", "newton (default), fast-newton, sgd or adam.", kind=str)
    iter_max: int | None = option(None, "The most iterations, for newton. Default 100.")
    epoch_max: int | None = option(
        None, "The most epochs. Default 30 for fast-newton, and 500 for sgd and adam."
    )
    step_max: int | None = option(None, "Stop after this many steps, also within an epoch.")
    time_max: float | None = option(None, "Stop after this many seconds of training.")
    patience: int | None = option(None, "Stop after this many records with no better validation.")
    keep: str = option(
        "last",
        "With --val: last (default), unless an earlier model is better by more than chance; or best.",
    )
    loss: str = option("mse", "mse (default) or cross-entropy.")
    C: float | None = option(
        None, "The regulariser is |weights|^2 / (2 C l); inf drops it. Default 500 / l, and at least 0.01."
    )
    smoothing: float = option(0.0, "Label smoothing: the share of a label that is spread over all classes.")
    balance: bool = option(False, "Weight each class equally, however many images it has.")
    pretrained: str | None = option(
        None,
        "Start from this network: a folder, or a name on the Hugging Face hub such as timm/resnet18.a1_in1k.",
    )
    freeze: str | int = option(
        0, "Hold this many of the first weighted layers, or all but the head. Default 0."
    )
    new_head: bool = option(False, "With --init, replace the last layer even if the model knows every label.")
    resize: tuple[int, int] | None = option(
        None, "Scale each image to cover these rows and columns, and crop its centre.", kind=list
    )
    group: int = option(32, "Images that share statistics in batch normalisation. Default 32.")
    seed: int = option(0, "Default 0.")
    float64: bool = option(False, "Compute in float64.")
    bfloat16: bool = option(False, "Multiply in bfloat16, with weights and sums in float32.")
    fast_math: bool = option(
        False, "On an accelerator, allow less precise products, and kernels whose bits differ between runs."
    )
    scale: float | None = option(None, "Divide pixels by this. Default 255 for 8-bit images.")
    channel_mean: bool = option(False, "Subtract each channel's mean, and not the mean image.")
    flip: bool = option(False, "Augment: mirror half the images.")
    alternate: bool = option(False, "With --flip, mirror each image in every other epoch. Not for newton.")
    shift: int = option(0, "Augment: move each image by up to this many pixels.")
    reflect: bool = option(False, "Fill the gap that a shift leaves with the image's reflection, not zeros.")
    mirror: bool = option(
        False, "Predict from both an image and its mirror image, which takes twice as long."
    )
    calibrate: bool = option(
        False, "Make the probabilities mean what they say. Without --val it may train twice."
    )
    f_sample: int | None = option(None, "Estimate each epoch's f from this many images. Default: all.")
    chunk: int | None = option(
        None, "The chunk size. For a solver without mini-batches, --bsize sets it too."
    )
    devices: int | Any = option(
        None, "Devices to use. Default: every accelerator, or one CPU device per core."
    )
    memory: str | int | None = option(None, "A budget such as 2GB. Default: what is free.")
    stream: bool = option(
        False, "Leave the images on the host or its disk, even if they fit the devices' memory."
    )
    low_memory: bool = option(
        False, "On CPU, take slower matrix products that leave no backlog, even if it fits."
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "solver", as_solver(self.solver))
        check_choice("loss", self.loss, LOSSES)
        check_choice("keep", self.keep, ("last", "best"))
        if self.step_max is not None:
            check_int("step_max", self.step_max, least=0)
        if self.C is not None:
            check_real("C", self.C, "(0, inf]")
        check_real("smoothing", self.smoothing, "[0, 1)")
        check_int("group", self.group, least=2)
        if self.float64 and self.bfloat16:
            raise InputError("--bfloat16 and --float64 exclude each other")
        if self.f_sample is not None:
            check_int("f_sample", self.f_sample)
        if self.patience is not None:
            check_int("patience", self.patience)
        if self.pretrained is not None:
            object.__setattr__(self, "pretrained", str(self.pretrained))
        if self.resize is not None:
            object.__setattr__(self, "resize", check_size(self.resize))
        freeze = str(self.freeze).strip().lower()
        if freeze != "all" and not freeze.isdecimal():
            raise InputError(f"freeze must be all or a whole number from 0, not {self.freeze!r}")
        object.__setattr__(self, "freeze", freeze if freeze == "all" else int(freeze))
        check_int("seed", self.seed, least=0)
        check_int("shift", self.shift, least=0)
        check_int("the number of iterations or epochs", self.limit, least=0)
        if self.time_max is not None:
            check_real("time_max", self.time_max, "(0, inf]")
        if self.scale is not None:
            check_real("scale", self.scale, "(0, inf)")
        if self.chunk is not None:
            check_int("the chunk size (bsize)", self.chunk)
        if not isinstance(self.devices, tuple | None):
            check_int("devices", self.devices)
        if self.memory is not None:
            parse_size(self.memory)

    @property
    def given_limit(self) -> int | None:
        return self.iter_max if self.solver.unit == "iteration" else self.epoch_max

    @property
    def limit(self) -> int:
        """The most iterations or epochs, whichever the solver counts."""
        return self.solver.default_limit if self.given_limit is None else self.given_limit

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64 if self.float64 else np.float32)

    def objective(self, net: Network) -> Objective:
        if self.shift >= min(net.input_shape[:2]):
            raise InputError(f"a shift of {self.shift} moves images of shape {net.input_shape} out of sight")
        if self.alternate and not (self.flip and self.solver.unit == "epoch"):
            notice("--alternate has no effect without --flip and a solver that walks through epochs")
        augment = (
            Augment(self.flip, self.shift, self.reflect, self.alternate) if self.flip or self.shift else None
        )
        return Objective(
            net,
            self.loss,
            self.C,
            augment=augment,
            smoothing=self.smoothing,
            group=self.group,
            mirror=self.mirror,
            bfloat16=self.bfloat16,
        )

    def with_flags(self, given: Mapping[str, Any]) -> "Settings":
        """These settings, changed by typed flags. `steps` stands for the limit; inputs are passed over."""
        flags, solver = dict(given), as_solver(given.get("solver", self.solver))
        own, (limit, *others) = flags_declared(type(solver)), limit_flags(solver)
        if "bsize" in flags and "bsize" not in own:
            if flags.get("chunk", flags["bsize"]) != flags["bsize"]:
                warn(f"for {solver.name}, --bsize {flags['bsize']} sets the chunk size; --chunk is ignored")
            flags["chunk"] = flags.pop("bsize")
        if limits := [flags.pop(name) for name in ("steps", limit, *others) if name in flags]:
            flags[limit] = limits[0]
        unused = {name for other in SOLVERS.values() for name in flags_declared(other)} | set(
            _LIMITS.values()
        )
        if unused := sorted((unused - {*own, limit}) & set(flags)):
            notice(f"{solver.name} has no use for {', '.join(f'--{flag}' for flag in unused)}")
        return with_values(self, flags | {"solver": with_values(solver, flags)})

    def flags(self) -> dict[str, Any]:
        """Every setting under its flag's name, as config.json records it."""
        values = {name: value for name, value in flag_values(self).items() if name not in _LIMITS.values()}
        named = {"solver": self.solver.name, limit_flags(self.solver)[0]: self.limit}
        return values | {"bsize": self.chunk} | named | flag_values(self.solver)


_LIMITS = {"iteration": "iter_max", "epoch": "epoch_max"}


def limit_flags(solver: Solver) -> tuple[str, ...]:
    check_choice("unit", solver.unit, _LIMITS)
    return _LIMITS[solver.unit], *solver.other_limit_flags


def setting_flags() -> dict[str, Flag]:
    """The flags of `Settings` and of every solver that has been defined."""
    holders = (*SOLVERS.values(), Settings)
    return {name: flag for holder in holders for name, flag in flags_declared(holder).items()}


def keyword_flags(options: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of a Python call, as flags."""
    flags = dict(options)
    if flags.pop("matrix_free", False):  # The released keyword for --Jacobian 0.
        flags["Jacobian"] = 0
    for name in flags:
        check_choice("option", name, ["steps", *setting_flags()])
    return flags


def keyword_settings(solver: Solver | str, options: Mapping[str, Any]) -> Settings:
    return Settings(as_solver(solver)).with_flags(keyword_flags(options))
