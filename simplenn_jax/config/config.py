"""All of a run's options as one frozen value, and the one merge of default, recorded and given values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from simplenn_jax.base.errors import InputError, check_choice, notice, warn
from simplenn_jax.config.groups import Hardware, Images, Learning, Limits, Reading, Sources, Transfer
from simplenn_jax.config.options import Flag, flag_values, flags_declared, read_flags, with_values
from simplenn_jax.config.solvers import SOLVERS, as_solver

Flags = Mapping[str, Any]
_LIMITS = {"iteration": "iter_max", "epoch": "epoch_max"}
# A run records its data and its network as it found them, and not as they were named.
_SETTINGS = (Learning, Limits, Transfer, Images, Hardware)


@dataclasses.dataclass(frozen=True)
class Config:
    sources: Sources = Sources()
    reading: Reading = Reading()
    learning: Learning = dataclasses.field(default_factory=Learning)
    limits: Limits = Limits()
    transfer: Transfer = Transfer()
    images: Images = Images()
    hardware: Hardware = Hardware()
    counts_waiting: bool = False  # The clock runs through all but a cold compilation, as under `auto`.
    times_horizon: bool = False  # The solver's horizon is only a bound, until the first steps are timed.

    @property
    def solver(self) -> Any:
        return self.learning.solver

    @property
    def limit_flag(self) -> str:
        check_choice("unit", self.solver.unit, _LIMITS)
        return _LIMITS[self.solver.unit]

    @property
    def given_limit(self) -> int | None:
        return getattr(self.limits, self.limit_flag)

    @property
    def limit(self) -> int:
        """The most iterations or epochs, whichever the solver counts."""
        return self.solver.default_limit if self.given_limit is None else self.given_limit

    def with_flags(self, **flags: Any) -> "Config":
        """`steps` stands for the limit. The options of other solvers are passed over."""
        solver = as_solver(flags.get("solver", self.solver))
        if "bsize" in flags and "bsize" not in flags_declared(type(solver)):
            if flags.get("chunk", flags["bsize"]) != flags["bsize"]:
                warn(f"for {solver.name}, --bsize {flags['bsize']} sets the chunk size; --chunk is ignored")
            flags["chunk"] = flags["bsize"]
        if "steps" in flags:
            flags[_LIMITS[solver.unit]] = flags["steps"]
        flags["solver"] = with_values(solver, flags)
        return dataclasses.replace(
            self, **{name: with_values(part, flags) for name, part in vars(self).items()}
        )

    def settings(self) -> dict[str, Any]:
        """Each under its flag's name, as config.json records them."""
        groups = [group for group in vars(self).values() if isinstance(group, _SETTINGS)]
        values = {name: value for group in groups for name, value in flag_values(group).items()}
        values = {name: value for name, value in values.items() if name not in _LIMITS.values()}
        values |= {"solver": self.solver.name, self.limit_flag: self.limit, "bsize": self.hardware.chunk}
        return values | flag_values(self.solver)


def known_flags() -> dict[str, Flag]:
    """Those of every group, and of every solver that has been defined."""
    holders = (*SOLVERS.values(), Sources, Reading, *_SETTINGS)
    return {name: flag for holder in holders for name, flag in flags_declared(holder).items()}


def keyword_flags(options: Flags, **named: Any) -> dict[str, Any]:
    """The keywords of a Python call. One of the `named` arguments that is None counts as not given."""
    for name in options:
        check_choice("option", name, ["steps", *known_flags()])
    return {name: value for name, value in named.items() if value is not None} | dict(options)


def _recorded_values(recorded: Flags, solver: Any) -> dict[str, Any]:
    """A `solver` that is given as an object has all its options given, apart from those that are None."""
    name = solver if isinstance(solver, str) else as_solver(solver).name
    if name != recorded["solver"]:
        raise InputError(f"the run's solver is {recorded['solver']}, not {name}")
    if isinstance(solver, str) and name not in SOLVERS:
        raise InputError(f"the run's solver is {name}; import its class, and go on from Python")
    own = {} if isinstance(solver, str) else flag_values(solver)
    known = known_flags()
    left = {flag: value for flag, value in recorded.items() if flag in known and own.get(flag) is None}
    return read_flags(left, known) | {"solver": solver}


def configured(given: Flags, recorded: Flags | None = None) -> Config:
    """What is `given`; for the rest, the settings that a run `recorded`; and for the rest, the defaults."""
    config = Config()
    if recorded is not None:
        config = config.with_flags(**_recorded_values(recorded, given.get("solver", recorded["solver"])))
        given = {**given, "solver": config.solver}
    config = config.with_flags(**given)
    if unused := unused_flags(config, given):
        notice(f"{config.solver.name} has no use for {', '.join(f'--{flag}' for flag in unused)}")
    return config


def unused_flags(config: Config, given: Flags) -> list[str]:
    """Those that belong to other solvers."""
    of_solvers = {name for solver in SOLVERS.values() for name in flags_declared(solver)}
    return sorted({*of_solvers, *_LIMITS.values()}.intersection(given) - config.settings().keys())
