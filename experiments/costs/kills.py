"""Runs that are killed at random moments and resumed must end in the bits of an unbroken run."""

import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import simplenn_jax as snn
from experiments import common
from simplenn_jax.cli.output import say_table

NET = """layers = [
  { type = "conv", channels = 4, size = 3, stride = 2 }, { type = "relu" }, { type = "maxpool", size = 2 },
  { type = "dropout", rate = 0.1 }, { type = "dense", units = "classes" },
]"""


def train(arguments: list[Any], folder: Path, kill: tuple[int, float] | None = None) -> int:
    """`kill` is a signal, and the seconds after compiling at which to send it."""
    command = [
        sys.executable,
        "-m",
        "simplenn_jax",
        "train",
        *map(str, arguments),
        "--out",
        str(folder),
        "--resume",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if kill and line.startswith("compiled"):
                time.sleep(kill[1])
                process.send_signal(kill[0])
    return process.returncode


def outcome(folder: Path) -> tuple[str, list[Any]]:
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return json.loads((folder / "result.json").read_text())["params_sha256"], [
        r | {"seconds": 0} for r in records
    ]


def survives(arguments: list[Any], folder: Path, kills: int, rng: random.Random) -> tuple[int, bool]:
    """How many kills landed, and whether the weights and metrics are those of an unbroken run."""
    if train(arguments, folder / "whole"):
        raise RuntimeError(f"the unbroken run failed: {arguments}")
    share, landed = json.loads((folder / "whole" / "result.json").read_text())["seconds"] / kills, 0
    for _ in range(kills):
        number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
        landed += train(arguments, folder / "broken", (number, rng.uniform(0, share))) in (
            130,
            -signal.SIGKILL,
        )
        if (folder / "broken" / "model.safetensors").exists():
            snn.load_model(folder / "broken")
    return landed, train(arguments, folder / "broken") == 0 and outcome(folder / "broken") == outcome(
        folder / "whole"
    )


def main() -> None:
    options = common.parser("costs.kills", __doc__)
    options.add_argument("--kills", type=int, default=5, help="for each solver")
    args, rng, rows = options.parse_args(), random.Random(0), []
    for solver in ("newton", "fast-newton", "sgd", "adam"):
        with tempfile.TemporaryDirectory() as name:
            Path(name, "net.toml").write_text(NET)
            limit = "--iter_max" if solver == "newton" else "--epoch_max"
            arguments = [
                "--net",
                Path(name, "net.toml"),
                "--solver",
                solver,
                limit,
                10,
                "--val",
                0.1,
                "--flip",
                "--shift",
                1,
            ]
            rows.append((solver, *survives(arguments, Path(name), args.kills, rng)))
    say_table(("solver", "kills", "same bits"), rows)
    common.bar_figure(
        args.out / "kills.png", [row[0] for row in rows], [row[1] * row[2] for row in rows], "kills survived"
    )


if __name__ == "__main__":
    main()
