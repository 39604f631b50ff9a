"""From operations and their scopes to functions with callers, children and source lines."""

import collections
import dataclasses
import linecache
import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from simplenn_jax.reports.hlo import Operation
from simplenn_jax.solvers.solver import SOLVERS

UNATTRIBUTED = "unattributed"
# The named scopes that count as functions, besides the names of solvers.
FUNCTIONS = {
    "init": "Builds the solver's first state",
    "shuffle": "Draws a permutation",
    "subsample": "Gathers a subsample or mini-batch",
    "line_search": "Backtracks, and takes the next gradient",
    "fun": "f over the data",
    "fungrad_minibatch": "f and its gradient, a chunk at a time",
    "CG": "Conjugate gradients",
    "Jacobian": "Stores the Jacobian, or linearises the model",
    "JTBJv": "One Gauss-Newton product",
    "Jv": "The Jacobian times a vector",
    "JTv": "The transposed Jacobian times a vector",
    "feedforward": "The forward pass",
    "padding_and_phiZ": "Pads, and builds patches or Winograd tiles; or the transpose of that",
    "maxpooling": "Picks each window's winner, or routes a derivative to it",
    "loss": "The loss and its derivative",
    "factors": "Estimates Kronecker factors",
    "eigh": "Decomposes the factors",
    "precondition": "Applies the factors' inverse",
    "orthogonalise": "Evens out the singular values of each weight's momentum",
    "plane": "The Gauss-Newton model along one or two directions",
    "update": "Moves the weights",
    "prepare_weights": "Transforms filters for the fast convolutions",
    "load_chunk": "Slices, scales and augments a chunk",
    "all_reduce": "Sums over devices, with the wait for the slowest",
}
_MOST_LINES = 8


class Measured(NamedTuple):
    operation: Operation
    seconds: float
    runs: int


class Frame(NamedTuple):
    """`site` is the scope up to this function, and `depth` counts the loops and branches after it."""

    name: str
    site: str
    depth: int


def call_stack(scope: str) -> list[Frame]:
    """The functions in a scope such as "jit(f)/JTv/transpose(jvp(feedforward))/layer:conv1/dot"."""
    frames: list[Frame] = []
    seen: set[str] = set()
    for match in re.finditer(r"[\w:\-]+", scope):
        word = match[0]
        # Derivatives repeat the scopes of the forward pass that they come from.
        derived = word == "feedforward" and not seen.isdisjoint(("Jv", "JTv"))
        if word in seen or derived or not (word in FUNCTIONS or word in SOLVERS or word.startswith("layer:")):
            continue
        seen.add(word)
        if word.startswith("layer:"):
            owner = next((frame.name for frame in reversed(frames) if frame.name in FUNCTIONS), "model")
            word = f"{owner}/{word.removeprefix('layer:')}"
        depth = len(re.findall(r"while/(?:body|cond)|/branch_", scope[match.end() :]))
        frames.append(Frame(word, scope[: match.end()], depth))
    return frames


@dataclasses.dataclass
class _Tally:
    total: float = 0.0
    own: float = 0.0
    flops: int = 0
    # For each call site, the (depth, runs) of each operation under it.
    sites: dict[str, list[tuple[int, int]]] = dataclasses.field(default_factory=dict)

    def add(self, item: Measured, frame: Frame, innermost: bool) -> None:
        self.total += item.seconds
        self.own += item.seconds * innermost
        self.flops += item.operation.flops * item.runs
        if not item.operation.inherits:
            self.sites.setdefault(frame.site, []).append((frame.depth, item.runs))

    def calls(self, devices: int) -> int:
        """Operations outside the function's own loops run once a call. XLA moves a few, so they vote."""

        def vote(operations: list[tuple[int, int]]) -> int:
            outermost = min(operations)[0]
            return statistics.mode(sorted(runs for depth, runs in operations if depth == outermost))

        return round(sum(map(vote, self.sites.values())) / devices)


def _about(name: str) -> str:
    return FUNCTIONS.get(
        name, "One step of the solver" if name in SOLVERS else "One layer's part of its caller"
    )


def _lines(seconds: dict[tuple[str, int], float]) -> list[dict[str, Any]]:
    return [
        {
            "file": "/".join(Path(file).parts[-2:]),
            "line": line,
            "code": linecache.getline(file, line).strip(),
            "seconds": s,
        }
        for (file, line), s in sorted(seconds.items(), key=lambda item: -item[1])[:_MOST_LINES]
    ]


def functions(measured: Iterable[Measured], seconds: float, devices: int) -> list[dict[str, Any]]:
    """A row a function, by falling total time, and last what none accounts for."""
    nodes, edges = collections.defaultdict(_Tally), collections.defaultdict(_Tally)
    lines = collections.defaultdict(lambda: collections.defaultdict(float))
    for item in measured:
        stack = call_stack(item.operation.scope)
        for level, frame in enumerate(stack):
            nodes[frame.name].add(item, frame, frame is stack[-1])
            if level:
                edges[stack[level - 1].name, frame.name].add(item, frame, False)
            if item.operation.source and item.seconds:
                lines[frame.name][item.operation.source] += item.seconds

    def links(name: str, side: int) -> list[dict[str, Any]]:
        found = [(pair[1 - side], tally) for pair, tally in edges.items() if pair[side] == name]
        found.sort(key=lambda link: -link[1].total)
        return [{"name": other, "calls": t.calls(devices), "seconds": t.total} for other, t in found]

    def row(name: str, tally: _Tally, about: str) -> dict[str, Any]:
        return {
            "name": name,
            "calls": tally.calls(devices),
            "total_seconds": tally.total,
            "self_seconds": tally.own,
            "gflops": tally.flops / tally.total / 1e9 if tally.flops and tally.total else None,
            "about": about,
            "callers": links(name, 1),
            "children": links(name, 0),
            "lines": _lines(lines[name]),
        }

    ranked = sorted(nodes.items(), key=lambda item: -item[1].total)
    rest = max(0.0, seconds - sum(tally.own for tally in nodes.values()))
    rows = [row(name, tally, _about(name)) for name, tally in ranked]
    return [
        *rows,
        row(UNATTRIBUTED, _Tally(rest, rest), "Dispatch, gaps between operations, and unnamed ones"),
    ]
