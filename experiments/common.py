"""What the scripts share: their data argument, their results folder, and measured subprocesses."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import simplenn_jax as snn


def parser(name: str, doc: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(f"python -m experiments.{name}", description=doc)
    made.add_argument(
        "--out", type=Path, default=Path("results", name.partition(".")[2]), help="for results and the figure"
    )
    return made


def load(spec: str) -> snn.Dataset:
    """DATA, or DATA@N for its first N training images."""
    path, _, count = spec.partition("@")
    data = snn.load_dataset(path)
    return data[: int(count)] if count else data


def sample_images(count: int, dim: tuple[int, int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The packaged sample, repeated and padded to any count and shape."""
    data, rows = snn.load_dataset(), np.arange(count) % 3000
    padded = np.pad(data.images, [(0, 0), (0, dim[0] - 28), (0, dim[1] - 28), (0, 0)])
    return np.repeat(padded, dim[2], axis=3)[rows], data.labels[rows]


def problem_for(data: snn.Dataset, net: Any, solver: Any, **options: Any) -> Any:
    """What `snn.train` would run, for a race that must pause it."""
    from simplenn_jax.config.config import configured, keyword_flags
    from simplenn_jax.runs.stages import load, resolve

    return resolve.resolve(*load.load(configured(keyword_flags(options, data=data, net=net, solver=solver))))


def loop_for(
    objective: Any, solver: Any, start: Any, training: Any, scaling: Any = None, **options: Any
) -> Any:
    """What `snn.fit` would run. `start` has the first weights and the key."""
    from simplenn_jax.config.config import configured
    from simplenn_jax.objective.objective import model_of
    from simplenn_jax.tasks.task import Unlabelled
    from simplenn_jax.training import build, peak, plan

    config = configured({"solver": solver, **options})
    chosen = plan.planned(config, model_of(objective), start[0], peak.Workload.of(training[0]))
    return build.build_loop(chosen, objective, Unlabelled(np.arange(0)), start, training, None, scaling)


def until(loop: Any, steps: int, first: Any = None) -> Any:
    """The snapshot after `steps` steps in all, from `first` or from the start."""
    *_, last = loop.with_flags(step_max=steps).snapshots(first or loop.begun())
    return last


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    """The JSON in `path`, computed only if it is not there, so that a stopped script goes on."""
    from simplenn_jax.store.storage import write_atomically

    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(compute()).encode())
    return json.loads(path.read_text())


class Finished(NamedTuple):
    """`lines` pairs each line of output with the seconds since the start."""

    status: int
    peak_bytes: int
    lines: list[tuple[float, str]]


def measured(*arguments: object, env: dict[str, str] | None = None, python: str = sys.executable) -> Finished:
    """Run Python with these arguments. The peak is the kernel's figure for resident memory (Linux)."""
    # A child's peak starts from its parent's at the fork, so a small process stands between them.
    wrapper = (
        "import os, subprocess, sys; _, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0);"
        "print(os.waitstatus_to_exitcode(status), usage.ru_maxrss * 1024)"
    )
    command, began = (
        [sys.executable, "-c", wrapper, python, *map(str, arguments)],
        time.perf_counter(),
    )
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, env=os.environ | (env or {}), **pipes) as process:
        *lines, (_, last) = [(time.perf_counter() - began, line.rstrip()) for line in process.stdout]
    return Finished(*map(int, last.split()), lines)


def simplenn(*arguments: object, env: dict[str, str] | None = None) -> Finished:
    done = measured("-m", "simplenn_jax", *arguments, env=env)
    if done.status:
        raise RuntimeError(f"simplenn {arguments} failed: {done.lines[-3:]}")
    return done


def bar_figure(
    path: Path, names: list[str], values: list[float], label: str, mark: float | None = None
) -> None:
    from simplenn_jax.store.figures import new_figure, save_figure

    figure, panels = new_figure(1, 1, width=8, height=1 + 0.27 * len(names))
    panels[0, 0].barh(names, values)
    panels[0, 0].set(xlabel=label, ylim=(len(names) - 0.4, -0.6))
    if mark is not None:
        panels[0, 0].axvline(mark, color="black", linewidth=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_figure(figure, path)
