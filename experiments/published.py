"""simpleNN's published study: test accuracy by C and subsample size, and memory by chunk size.

Its figures are for all of CIFAR-10 and 100 iterations, which is `cifar10 --scale 1`.
"""

import functools
import itertools
import math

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


def main() -> None:
    options = common.parser("published", __doc__)
    options.add_argument("data", nargs="?", default="cifar10", help="with a test part")
    options.add_argument("--scale", type=float, default=1, help="the share of the training images to use")
    options.add_argument("--iterations", type=int, default=100)
    options.add_argument("--nets", nargs="+", choices=ACCURACY, default=list(ACCURACY))
    args = options.parse_args()
    data = common.load(args.data)
    data, found = data[: round(args.scale * len(data))], {}
    print(f"ours: {len(data)} images, {args.iterations} iterations; published (in brackets): 50000 and 100")

    def accuracy(net: str, C: float, share: float) -> float:
        solver = snn.NewtonCG(math.ceil(share * len(data)))
        return 100 * snn.train(data, net, solver, C=C, steps=args.iterations).result["test_accuracy"]

    folder = args.out / f"{args.data.rstrip('/').rpartition('/')[2]}-{len(data)}-{args.iterations}"
    for net in args.nets:
        for share, C in itertools.product(SHARES, ACCURACY[net]):
            found[net, C, share] = common.remembered(
                folder / f"{net}-{C}-{share}.json", functools.partial(accuracy, net, C, share)
            )
        rows = [
            (
                f"C = {C}",
                *(
                    f"{found[net, C, share]:.2f} ({theirs:.2f})"
                    for share, theirs in zip(SHARES, row, strict=True)
                ),
            )
            for C, row in ACCURACY[net].items()
        ]
        say_table((net, *(f"subsample {share:.0%}" for share in SHARES)), rows)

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
    names = [f"{net}, C {C}, {share:.0%}" for net, C, share in found]
    common.bar_figure(args.out / "published.png", names, list(found.values()), "test accuracy (%)")


if __name__ == "__main__":
    main()
