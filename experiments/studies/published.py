"""simpleNN's published study on CIFAR-10: test accuracy by C and subsample size, and memory by chunk size.

By default it runs one cell. Each cell is a run folder under --out, so the same command resumes it.
"""

import argparse
import itertools
import math

import numpy as np

import simplenn_jax as snn

snn.configure()

from experiments import common
from simplenn_jax.cli.output import say_table

SHARES, CHUNKS = (0.1, 0.05, 0.01), (1024, 512, 256)
ACCURACY = {
    "CNN_4layers": {0.01: (78.09, 78.33, 75.62), 0.1: (74.96, 75.33, 73.45), 1: (73.03, 73.35, 72.82)},
    "CNN_7layers": {0.01: (80.61, 81.41, 75.50), 0.1: (74.06, 73.55, 75.90), 1: (71.03, 70.83, 76.29)},
}
MEMORY_GB = {"CNN_4layers": (3.1, 1.8, 1.1), "CNN_7layers": (7.2, 3.8, 2.1)}


def stretched(data: snn.Dataset) -> snn.Dataset:
    """Each image stretched to span 0 to 1, as simpleNN did when it published the study (commit 8ad06be)."""
    images = data.images.astype(np.float32)
    images -= images.min(axis=(1, 2, 3), keepdims=True)
    images /= images.max(axis=(1, 2, 3), keepdims=True)
    return snn.Dataset(images, data.labels, None if data.test is None else stretched(data.test))


def cell(data: snn.Dataset, net: str, C: float, share: float, args: argparse.Namespace) -> tuple[str, ...]:
    solver = snn.NewtonCG(math.ceil(share * len(data)))
    out = args.out / f"{net}-{C:g}-{share:g}{'-stretched' if args.stretch else ''}"
    result = snn.train(data, net, solver, C=C, steps=args.iterations, out=out, resume=True).result
    ours, theirs = 100 * result["test_accuracy"], ACCURACY[net][C][SHARES.index(share)]
    return net, f"{C:g}", f"{share:.0%}", f"{ours:.2f}", f"{theirs:.2f}", f"{result['seconds'] / 60:.0f}"


def main() -> None:
    options = common.parser("studies.published", __doc__)
    options.add_argument("data", nargs="?", default="cifar10", help="all of CIFAR-10, with its test part")
    options.add_argument("--iterations", type=int, default=100, help="the study has 100")
    options.add_argument("--nets", nargs="+", choices=ACCURACY, default=["CNN_4layers"])
    options.add_argument("--C", nargs="+", type=float, choices=(0.01, 0.1, 1), default=[0.01])
    options.add_argument("--shares", nargs="+", type=float, choices=SHARES, default=[0.05])
    options.add_argument("--stretch", action="store_true", help="scale each image as the study did")
    args = options.parse_args()
    data = stretched(common.load(args.data)) if args.stretch else common.load(args.data)
    rows = [cell(data, *point, args) for point in itertools.product(args.nets, args.C, args.shares)]
    say_table(("network", "C", "subsample", "test accuracy %", "published", "minutes"), rows)

    def gigabytes(net: str, chunk: int) -> float:
        solver = snn.NewtonCG(product="recomputed")
        return (
            snn.memory_report(snn.preset(net, (32, 32, 3)), solver, chunk=chunk, devices=1)["peak_bytes"]
            / 2**30
        )

    rows = [
        (net, *(f"{gigabytes(net, c):.2f} ({gb})" for c, gb in zip(CHUNKS, row, strict=True)))
        for net, row in MEMORY_GB.items()
    ]
    say_table(("predicted GB at full scale, one device", *(f"chunk {chunk}" for chunk in CHUNKS)), rows)


if __name__ == "__main__":
    main()
