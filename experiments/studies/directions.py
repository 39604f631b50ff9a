"""Sets whose classes differ by direction, which `auto` must not mirror, and its accuracy on them."""

import numpy as np

import simplenn_jax as snn
from experiments import common


def arrows(count: int, seed: int) -> snn.Dataset:
    """A small white arrow that points left or right, anywhere on coloured blocks."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    rows, columns = np.indices((7, 7))
    arrow = (rows == 3) | (np.abs(rows - 3) == columns)
    images = rng.integers(0, 200, (count, 4, 4, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    for image, label, (top, left) in zip(images, labels, rng.integers(0, 26, (count, 2)), strict=True):
        image[top : top + 7, left : left + 7][arrow[:, ::-1] if label else arrow] = 255
    return snn.Dataset(images, labels)


def one_pair(count: int, seed: int) -> snn.Dataset:
    """Fifty noisy patterns. All are symmetric but the first two, which are each other's mirror images."""
    patterns = np.random.default_rng(0).integers(40, 216, (50, 16, 16, 1))
    patterns[2:, :, 8:] = patterns[2:, :, 7::-1]
    patterns[1] = patterns[0, :, ::-1]
    labels = np.arange(count) % 50
    noise = 25 * np.random.default_rng(seed).normal(size=(count, 16, 16, 1))
    return snn.Dataset(np.uint8((patterns[labels] + noise).clip(0, 255)), labels)


def main() -> None:
    options = common.parser("studies.directions", __doc__)
    options.add_argument("--seconds", type=float, default=10)
    seconds = options.parse_args().seconds
    snn.configure()
    for make, count in ((arrows, 600), (one_pair, 1000)):
        for seed in (1, 2, 3):
            result = snn.auto(make(count, seed), seconds, test=make(1000, 0), calibrate=False).result
            print(
                f"{make.__name__}: flip {result['settings']['flip']}, {result['test_accuracy']:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
