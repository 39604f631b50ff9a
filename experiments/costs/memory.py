"""Predicted against measured peak memory, each run in its own process with a cold compilation cache."""

import concurrent.futures
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import simplenn_jax as snn
from experiments import common
from simplenn_jax.base.sizes import format_size, parse_size
from simplenn_jax.cli.output import say_table
from simplenn_jax.config.config import known_flags
from simplenn_jax.config.options import read_flags
from simplenn_jax.models.network.description import build

WIDE = """layers = [
  { type = "conv", channels = 16, size = 3, padding = 1 }, { type = "tanh" }, { type = "avgpool", size = 2 },
  { type = "dense", units = 1024 }, { type = "relu" }, { type = "dense", units = 10 },
]"""
_STAGE = '{ type = "conv", channels = 16, size = 3, padding = 1 }, { type = "relu" }, ' * 10
_POOL = '{ type = "maxpool", size = 2 }, '
DEEP = f'layers = [{_POOL.join([_STAGE] * 3)}{{ type = "dense", units = 10 }}]'
FILES = {"wide.toml": WIDE, "deep.toml": DEEP}
NETWORKS = {"CNN_4layers": (28, 28, 1), "CNN_7layers": (32, 32, 3), "wide.toml": (28, 28, 1)}
NEWTON = ["--iter_max", 1, "--CGmax", 2, "--GNsize", 512]
SOLVERS = {
    "newton, stored": [*NEWTON, "--product", "stored"],
    "newton, linearised": [*NEWTON, "--product", "linearised"],
    "fast-newton": ["--solver", "fast-newton", "--epoch_max", 1],
    "sgd": ["--solver", "sgd", "--epoch_max", 1, "--lr", 1e-4, "--bsize", 256],
    "adam": ["--solver", "adam", "--epoch_max", 1, "--bsize", 256],
}
# What the grid lacks: batch normalisation, Kronecker factors, and fast-newton's second stage.
OTHERS = {
    "Swift2, fast-newton": ("Swift2", (32, 32, 3), 1024, ["--solver", "fast-newton", "--horizon", 8]),
    "Swift3, fast-newton": ("Swift3", (32, 32, 3), 1024, ["--solver", "fast-newton", "--horizon", 8]),
    **{
        f"{net}, newton, kronecker": (net, NETWORKS[net], 1024, [*NEWTON, "--preconditioner", "kronecker"])
        for net in ("CNN_4layers", "CNN_7layers")
    },
    **{
        f"{net}, fast-newton, 28 epochs": (
            net,
            NETWORKS[net],
            1024,
            ["--solver", "fast-newton", "--epoch_max", 28],
        )
        for net in ("CNN_4layers", "wide.toml")
    },
}
CHUNKS = (4, 32, 128)
BUDGETS = {"CNN_4layers": "1.1GB", "CNN_7layers": "2.1GB"}


def measure(net: str, dim: tuple[int, int, int], count: int, flags: list[Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        folder, (x, y) = Path(name), common.sample_images(count, dim)
        np.savez(folder / "data.npz", x=x, y=y)
        if net in FILES:
            (folder / net).write_text(FILES[net])
        arguments = [
            folder / "data.npz",
            "--net",
            folder / net if net in FILES else net,
            "--out",
            folder / "run",
        ]
        done = common.simplenn("train", *arguments, *flags, env={"SIMPLENN_CACHE": name})
        config = json.loads((folder / "run" / "config.json").read_text())
    return {
        "measured": done.peak_bytes,
        "settings": config["settings"],
        "network": config["network"],
        "count": count,
    }


def predicted(result: dict[str, Any]) -> int:
    report = snn.memory_report  # Importing it defines every solver's flags.
    flags = read_flags(result["settings"], known_flags())
    return report(build(result["network"]), instances=result["count"], **flags)["peak_bytes"]


def main() -> None:
    options = common.parser("costs.memory", __doc__)
    options.add_argument(
        "--budgets",
        action="store_true",
        help="instead, one iteration at CIFAR-10's size under simpleNN's budgets",
    )
    options.add_argument(
        "--third", action="store_true", help="one chunk size for each network and solver, in rotation"
    )
    options.add_argument("--deep", action="store_true", help="instead, 30 convolutions with three solvers")
    options.add_argument("--jobs", type=int, default=1, help="runs at once")
    args = options.parse_args()
    cases = {
        f"{net}, {solver}, chunk {chunk}": (net, dim, 1024, [*flags, "--chunk", chunk])
        for i, (net, dim) in enumerate(NETWORKS.items())
        for j, (solver, flags) in enumerate(SOLVERS.items())
        for k, chunk in enumerate(CHUNKS)
        if not args.third or (i + j) % 3 == k
    } | OTHERS
    if args.deep:
        solvers = ("newton, stored", "fast-newton", "adam")
        cases = {f"deep.toml, {name}": ("deep.toml", (28, 28, 1), 1024, SOLVERS[name]) for name in solvers}
    if args.budgets:
        flags = ["--iter_max", 1, "--CGmax", 2, "--memory"]
        cases = {
            f"{net}, {budget}": (net, (32, 32, 3), 50_000, [*flags, budget])
            for net, budget in BUDGETS.items()
        }
    with concurrent.futures.ThreadPoolExecutor(args.jobs) as pool:
        results = list(
            pool.map(
                lambda name: common.remembered(args.out / f"{name}.json", lambda: measure(*cases[name])),
                cases,
            )
        )
    snn.configure()
    results = [result | {"predicted": predicted(result)} for result in results]
    errors = [100 * (result["predicted"] / result["measured"] - 1) for result in results]
    rows = [
        (
            name,
            r["settings"].get("product"),
            format_size(r["predicted"]),
            format_size(r["measured"]),
            f"{error:+.1f}%",
        )
        for name, r, error in zip(cases, results, errors, strict=True)
    ]
    say_table(("run", "product", "predicted", "measured", "error"), rows)
    over = [
        n
        for n, r in zip(cases, results, strict=True)
        if r["measured"] > parse_size(r["settings"]["memory"] or 2**60)
    ]
    print(
        f"largest error {max(map(abs, errors)):.1f}%"
        + (f"; over budget: {over or 'none'}" if args.budgets else "")
    )
    common.bar_figure(
        args.out / "memory.png", list(cases), errors, "predicted over measured peak (%)", mark=0
    )


if __name__ == "__main__":
    main()
