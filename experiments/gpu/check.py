"""A report on this machine's accelerator: is the result right, does it repeat, and how fast is it?

It is meant to take under ten minutes on a GPU. Its exit status is 1 if a check fails.
"""

import concurrent.futures
import importlib.util
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from experiments import common
from experiments.races import recipe
from simplenn_jax.cli.output import say

Row = tuple[str, str, bool | None]
_MODES = {
    "float32": {},
    "float32 with --fast_math": {"fast_math": True},
    "bfloat16": {"bfloat16": True},
    "bfloat16 with --fast_math": {"bfloat16": True, "fast_math": True},
}


def probes(data: str, small_net: str | None) -> dict[str, list[dict[str, Any]]]:
    """The arguments of each probe. Only the timed ones need the device to themselves."""
    classic, swift = small_net or "CNN_4layers", small_net or "Swift5"
    batch, chunks, steps = (16, [8], 2) if small_net else (512, [256, 1024, 4096], 150)
    newton = {"net": classic, "solver": "newton", "CGmax": 10}
    modern = {
        "net": swift,
        "C": 1,
        "loss": "cross-entropy",
        "first_batch": batch,
        "group": batch,
        "flip": True,
    }
    modes = list(_MODES.items())[:: 3 if small_net else 1]
    checks = [{"probe": "device"}, {"probe": "repeats", **newton}]
    checks += [{"probe": "repeats", "solver": "fast-newton", "bfloat16": True, **modern}]
    timed = [{"probe": "coverage", **newton}]
    timed += [
        {"probe": "forms", "net": classic, "chunk": chunk, "data": f"{data}@{max(chunks)}"}
        for chunk in chunks
    ]
    timed += [{"probe": "pace", "modes": dict([mode]), "steps": steps, **modern} for mode in modes]
    return {
        kind: [{"data": data} | one for one in found]
        for kind, found in (("checks", checks), ("timed", timed))
    }


def probed(arguments: dict[str, Any], env: dict[str, str]) -> list[Row]:
    done = common.measured("-m", "experiments.gpu.probes", json.dumps(arguments), env=env)
    if done.status:
        return [(arguments["probe"], " / ".join(line for _, line in done.lines[-3:]), False)]
    return json.loads(next(line for _, line in reversed(done.lines) if line.startswith("[[")))


def reference_cases(env: dict[str, str]) -> list[Row]:
    done = common.measured("-m", "pytest", "-q", "-x", "tests/solvers/test_reference.py", env=env)
    return [("simpleNN's reference cases, in float64", done.lines[-1][1], done.status == 0)]


def race(data: str, seconds: float, folder: Path) -> list[Row]:
    file = recipe.as_npz(data, folder)
    ours = recipe.run_auto(file, seconds, 0, folder, [])
    found = {f"auto ({ours['config']['settings']['horizon']} steps)": ours}
    if importlib.util.find_spec("torch"):
        found["the PyTorch recipe"] = recipe.run_recipe(file, seconds, 0)
    return [
        (
            f"{name} in {seconds:g} s",
            f"{run['test_accuracy']:.2%}; the command took {run['wall']:.0f} s",
            None,
        )
        for name, run in found.items()
    ]


def main(arguments: list[str] | None = None) -> int:
    options = common.parser("gpu.check", __doc__)
    options.add_argument("data", nargs="?", default="cifar10", help="DATA with a test part")
    options.add_argument("--seconds", type=float, default=10, help="of the race; 0 leaves it out")
    options.add_argument("--jobs", type=int, default=6, help="processes at once; a TPU takes only 1")
    options.add_argument(
        "--small", metavar="NET", help="take this network and few steps throughout, as on CPU"
    )
    args = options.parse_args(arguments)
    rows: list[Row] = []

    def show(found: list[Row]) -> None:
        for what, result, good in found:
            rows.append((what, result, good))
            say(f"{ ({True: 'ok', False: 'FAILED', None: ''}[good]):7}{what}: {result}")

    with tempfile.TemporaryDirectory() as cache, concurrent.futures.ThreadPoolExecutor(args.jobs) as pool:
        env = {"SIMPLENN_CACHE": cache, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        data = str(recipe.as_npz(args.data, Path(cache)))
        wanted = probes(data, args.small)
        checks = [
            pool.submit(reference_cases, env),
            *(pool.submit(probed, one, env) for one in wanted["checks"]),
        ]
        for check in checks:
            show(check.result())
        for one in wanted["timed"]:
            show(probed(one, env))
        show(race(data, args.seconds, Path(cache)) if args.seconds else [])
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "report.json").write_text(json.dumps(rows, indent=1))
    return int(any(good is False for _, _, good in rows))


if __name__ == "__main__":
    sys.exit(main())
