"""From nothing: the angle of rotated images, and the tags of two images side by side."""

import simplenn_jax as snn

snn.configure()

import numpy as np
from PIL import Image

from experiments import common


def angles(data: snn.Dataset, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    degrees = rng.uniform(-45, 45, len(data))
    pairs = zip(data.images[..., 0], degrees, strict=True)
    images = [Image.fromarray(image).rotate(angle, Image.Resampling.BILINEAR) for image, angle in pairs]
    return np.stack(images)[..., None], degrees


def tags(data: snn.Dataset, rng: np.random.Generator) -> tuple[np.ndarray, list[set[int]]]:
    others = rng.permutation(len(data))
    labels = [set(pair) for pair in zip(data.labels.tolist(), data.labels[others].tolist(), strict=True)]
    return np.concatenate([data.images, data.images[others]], 2), labels


def main() -> None:
    parts = {part.__name__: part for part in (angles, tags)}
    options = common.parser("studies.tasks", __doc__)
    options.add_argument("part", choices=parts)
    options.add_argument("data", help="Grey images with a test part: DATA, or DATA@N.")
    options.add_argument("--seconds", type=float, default=20)
    options.add_argument("--seeds", type=int, default=3)
    args, rng = options.parse_args(), np.random.default_rng(0)
    data, made = common.load(args.data), parts[args.part]
    problem = snn.Dataset(*made(data, rng), snn.Dataset(*made(data.test[:2000], rng)))
    for seed in range(args.seeds):
        result = snn.auto(problem, args.seconds, seed=seed).result
        name = f"test_{result['estimate']['metric']}"
        print(
            f"{result['settings']['horizon']} steps, {name} {result[name]:.4f}, {result['estimate']}",
            flush=True,
        )


if __name__ == "__main__":
    main()
