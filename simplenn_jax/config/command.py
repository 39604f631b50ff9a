"""Options as they are typed in a shell."""

import dataclasses
import os
import shlex
from typing import Any

from simplenn_jax.config.config import Config


def spelt(flag: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no_{flag}"]
    if isinstance(value, tuple) and isinstance(value[0], str):
        return [word for each in value for word in (f"--{flag}", each)]
    return [f"--{flag}", *map(str, value if isinstance(value, tuple) else [value])]


def train_command(config: Config) -> str:
    """With each option that differs from its default. An object from Python is left to the reader."""
    defaults = Config().with_flags(solver=config.solver.name, chunk=config.hardware.chunk).settings()
    defaults |= {"solver": None, "chunk": None}
    flags = {name: value for name, value in config.settings().items() if value != defaults[name]}
    flags["crop"] = config.images.resize and config.images.crop
    named = vars(config.sources) | dataclasses.asdict(config.reading)
    flags = {
        name: value
        for name, value in (named | flags).items()
        if isinstance(value, str | os.PathLike | int | float | tuple)
    }
    data = str(flags.pop("data", "DATA"))
    return shlex.join(["simplenn", "train", data, *(word for pair in flags.items() for word in spelt(*pair))])
