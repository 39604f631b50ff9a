"""An exact head on DINOv2: its time beside PyTorch's, its estimate, one photo's cost, and large sets."""

import simplenn_jax as snn

snn.configure()

import argparse
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from experiments import common
from simplenn_jax.base.machine import processor
from simplenn_jax.base.sizes import format_size

DINO = "facebook/dinov2-small"


def without_photos(cache: Path) -> dict[str, str]:
    """An environment whose cache has its compiled programs, but nothing decoded and no features."""
    for name in ("images", "features"):
        shutil.rmtree(cache / name, ignore_errors=True)
    return {"SIMPLENN_CACHE": str(cache)}


def run(args: argparse.Namespace, title: str, *flags: object) -> None:
    with tempfile.TemporaryDirectory() as out:
        done = common.simplenn(
            "auto", *flags, "--pretrained", DINO, "--out", out, env=without_photos(args.out / "cache")
        )
        result = json.loads(Path(out, "result.json").read_bytes())
    figures = (
        f"{done.lines[-1][0]:.1f} s, {format_size(done.peak_bytes)}, test accuracy {result['test_accuracy']}"
    )
    print(f"{title}: {figures}, at {result['settings']['resize']}, {result['estimate']}", flush=True)


def race(args: argparse.Namespace) -> None:
    """FOLDER has the parts train and test."""
    flags = "--freeze", "all", "--resize", 224, 224
    with tempfile.TemporaryDirectory() as few:
        for label in (args.folder / "train").iterdir():
            Path(few, label.name).mkdir()
            for file in sorted(label.iterdir())[:8]:
                shutil.copy(file, Path(few, label.name))
        run(args, "compiling on a few photos", few, *flags)
    run(args, "ours", args.folder, *flags)
    peer = Path(__file__).with_name("torch_probe.py")
    done = common.measured(peer, args.folder / "train", args.folder / "test", python=args.torch)
    print(f"PyTorch: {done.lines[-1][0]:.1f} s, {format_size(done.peak_bytes)}, {done.lines[-1][1]}")


def budget(args: argparse.Namespace) -> None:
    for title in ("cold", "warm"):
        run(args, title, args.folder, "--time_max", 60)


def near_copies(images: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Each image `count` times, moved by a few pixels."""
    return np.stack(
        [np.roll(image, rng.integers(-3, 4, 2), (0, 1)) for image in images for _ in range(count)]
    )


def coverage(args: argparse.Namespace) -> None:
    """How often the interval holds the test accuracy, over 20 draws of 100 to 400 images."""
    rng = np.random.default_rng(0)
    data = snn.load_dataset(args.folder, resize=(args.side, args.side), crop=False)
    pool = data[np.sort(rng.permutation(len(data))[: args.pool])]
    copies = near_copies(pool.images[rows := rng.permutation(len(pool))[: args.pool // 4]], 4, rng)
    for title in ("single images", "groups of four near-copies", "the same, ungrouped"):
        held, gaps = 0, []
        for _ in range(20):
            count = rng.integers(100, 401)
            if title == "single images":
                train = pool[rng.permutation(len(pool))[:count]]
            else:
                groups = rng.permutation(len(rows))[: count // 4].repeat(4)
                images = copies[4 * groups + np.arange(len(groups)) % 4]
                given = None if "ungrouped" in title else groups
                train = snn.Dataset(images, pool.labels[rows[groups]], data.test, groups=given)
            result = snn.auto(train, pretrained=DINO, freeze="all", resize=train.dim[:2]).result
            held += result["estimate"]["low"] <= result["test_accuracy"] <= result["estimate"]["high"]
            gaps.append(result["estimate"]["value"] - result["test_accuracy"])
        print(
            f"{title}: {held} of 20; the estimate is {100 * np.mean(gaps):+.1f} points off on average",
            flush=True,
        )


def single(args: argparse.Namespace) -> None:
    """FOLDER is a run. It alternates `predict` on one image with the jitted export."""
    model = snn.load_model(args.folder)
    image = np.random.default_rng(0).integers(0, 256, (1, *model.net.input_shape), np.uint8)
    exported = jax.jit(model.export(("cpu",)).call)
    ways = [lambda: model.predict(image), lambda: exported(np.float32(image)).block_until_ready()]
    seconds = np.zeros((21, 2))
    for turn, way in np.ndindex(seconds.shape):
        began = time.perf_counter()
        ways[way]()
        seconds[turn, way] = time.perf_counter() - began
    ours, theirs = 1000 * np.median(seconds[1:], 0)
    print(f"predict {ours:.1f} ms, the export {theirs:.1f} ms, ratio {ours / theirs:.2f}")


def scale(args: argparse.Namespace) -> None:
    """It writes JPEG files of 100 classes under FOLDER."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 192, (100, 8, 8, 3)).repeat(8, 1).repeat(8, 2)
    for count in (5000, 50_000):
        folder = args.folder / str(count)
        for number in range(0 if folder.exists() else count):
            (folder / f"c{number % 100}").mkdir(parents=True, exist_ok=True)
            pixels = np.uint8(patterns[number % 100] + rng.integers(0, 64, (64, 64, 3)))
            Image.fromarray(pixels).save(folder / f"c{number % 100}" / f"{number}.jpg")
        run(args, f"{count} photos", folder, "--freeze", "all", "--resize", args.side, args.side)


def main() -> None:
    parts = {part.__name__: part for part in (race, budget, coverage, single, scale)}
    options = common.parser("photos.heads", __doc__)
    options.add_argument("part", choices=parts)
    options.add_argument("folder", type=Path)
    options.add_argument("--side", type=int, default=112, help="Of the images, for coverage and scale.")
    options.add_argument("--pool", type=int, default=2000, help="The images that coverage draws from.")
    options.add_argument("--torch", default=sys.executable, help="A Python that has torch and transformers.")
    args = options.parse_args()
    print(processor().name, flush=True)
    parts[args.part](args)


if __name__ == "__main__":
    main()
