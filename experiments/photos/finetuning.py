"""Photos: fine-tuning against torch_finetune.py, a set larger than the budget, and the cost of loading.

TRAIN and TEST are folders of photos. `enlarged` makes such folders from any DATA.
"""

import argparse
import functools
import json
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import simplenn_jax as snn
from experiments import common
from simplenn_jax.base.machine import processor
from simplenn_jax.base.sizes import format_size, parse_size
from simplenn_jax.cli.output import say_table

RESNET = "timm/resnet18.a1_in1k"


def write_photos(data: snn.Dataset, folder: Path, count: int, side: int) -> Path:
    for number in range(count):
        image, label = data.images[number % len(data)], data.labels[number % len(data)]
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        photo = Image.fromarray(image.squeeze()).convert("RGB").resize((side, side), Image.Resampling.BICUBIC)
        photo.save(folder / str(label) / f"{number}.jpg", quality=92)
    return folder


def enlarged(args: argparse.Namespace) -> None:
    data = common.load(args.paths[0])
    write_photos(data, args.out / "train", len(data), 224)
    write_photos(data.test, args.out / "test", min(len(data.test), 1000), 224)


def ours(command: str, data: Any, cache: Path, *flags: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        done = common.simplenn(command, data, "--out", out, *flags, env={"SIMPLENN_CACHE": str(cache)})
        result = json.loads(Path(out, "result.json").read_bytes())
    return result | {"wall": done.lines[-1][0], "peak_bytes": done.peak_bytes}


def peer(train: str, test: str, *arguments: Any) -> dict[str, Any]:
    wall, line = common.measured(
        Path(__file__).with_name("torch_finetune.py"), train, test, *arguments
    ).lines[-1]
    return json.loads(line) | {"wall": wall}


def show(runs: dict[str, dict[str, Any]]) -> None:
    rows = [
        (name, f"{r['test_accuracy']:.1%}", f"{r['seconds']:.0f}", f"{r['wall']:.0f}")
        for name, r in runs.items()
    ]
    say_table(("entrant", "test accuracy", "its own seconds", "the whole command"), rows)


def head(args: argparse.Namespace) -> None:
    """The first run compiles. The second has that cache, but no decoded images."""
    (train, test), cache, runs = args.paths, args.out / "cache", {}
    flags = "--test", test, "--pretrained", RESNET, "--freeze", "all", "--resize", 224, 224, "--time_max", 900
    for name in ("ours, the first run", "ours, compiled"):
        shutil.rmtree(cache / "images", ignore_errors=True)
        runs[name] = ours("auto", train, cache, *flags)
    show(runs | {"the peer's head": peer(train, test, "head")})


def whole(args: argparse.Namespace) -> None:
    """The peer's seconds include decoding and testing, and ours do not, so we get 85% of them."""
    (train, test), folder = args.paths, args.out / "-".join(Path(args.paths[0]).resolve().parts[-2:])
    file = folder / f"peer-{args.epochs}.json"
    runs = {"the peer's all": common.remembered(file, lambda: peer(train, test, "all", args.epochs))}
    seconds = round(0.85 * runs["the peer's all"]["seconds"])
    for freeze in ("all", 0):
        flags = "--test", test, "--pretrained", RESNET, "--freeze", freeze, "--time_max", seconds
        runs[f"ours, --freeze {freeze}"] = common.remembered(
            folder / f"freeze-{freeze}-{seconds}.json",
            functools.partial(ours, "auto", train, args.out / "cache", *flags),
        )
    show(runs)


def streaming(args: argparse.Namespace) -> None:
    budget, side, sample = parse_size(args.memory), 128, snn.load_dataset()
    with tempfile.TemporaryDirectory() as name:
        count, rows, folder = 3 * budget // (3 * side**2) + 1, [], Path(name)
        write_photos(sample, folder / "set", count, 28)
        flags = (
            "--resize",
            side,
            side,
            "--net",
            "Swift1",
            "--solver",
            "fast-newton",
            "--C",
            1,
            "--f_sample",
            512,
            "--horizon",
            300,
        )
        for title, limit in (
            ("from disk, decoding first", ["--memory", budget]),
            ("in memory", []),
            ("from disk", ["--memory", budget]),
        ):
            run = ours("train", folder / "set", folder / "cache", *flags, *limit)
            rows.append(
                (title, format_size(run["peak_bytes"]), f"{run['seconds']:.1f}", run["params_sha256"][:8])
            )
    print(f"{count} images, {format_size(3 * count * side**2)} once decoded; the budget is {args.memory}")
    say_table(("run", "peak", "training seconds", "weights"), rows)


def loading(args: argparse.Namespace) -> None:
    rows = []
    for count in (1_000, 10_000):
        with tempfile.TemporaryDirectory() as name:
            folder, seconds = write_photos(snn.load_dataset(), Path(name), count, 128), []
            for _ in range(2):
                began = time.perf_counter()
                assert np.shape(snn.load_dataset(folder, resize=(64, 64)).images) == (count, 64, 64, 3)
                seconds.append(f"{time.perf_counter() - began:.2f}")
            rows.append((count, *seconds))
    say_table(("files", "seconds, decoding", "from the cache"), rows)


def main() -> None:
    parts = {part.__name__: part for part in (enlarged, head, whole, streaming, loading)}
    options = common.parser("photos.finetuning", __doc__)
    options.add_argument("part", choices=parts)
    options.add_argument("paths", nargs="*", help="TRAIN TEST for head and whole; DATA@COUNT for enlarged")
    options.add_argument("--epochs", type=int, default=3, help="of the peer's all")
    options.add_argument("--memory", default="700MB", help="the budget for streaming")
    args = options.parse_args()
    print(processor().name, flush=True)
    parts[args.part](args)


if __name__ == "__main__":
    main()
