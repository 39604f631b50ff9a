"""Newton against SGD by sensitivity to settings: how far test accuracy moves when one is varied.

simpleNN compares 100 Newton iterations with 500 epochs of SGD on CIFAR-10, which is `cifar10 --scale 1`.
"""

import functools
import math
from typing import Any

import simplenn_jax as snn

snn.configure()

from experiments import common
from simplenn_jax.cli.output import say_table


def main() -> None:
    options = common.parser("studies.sensitivity", __doc__)
    options.add_argument("data", nargs="?", default="cifar10", help="with a test part")
    options.add_argument("--scale", type=float, default=1, help="the share of the training images to use")
    options.add_argument(
        "--iterations", type=int, default=100, help="of Newton; SGD gets five times as many epochs"
    )
    options.add_argument("--net", default="CNN_4layers")
    args = options.parse_args()
    data = common.load(args.data)
    data = data[: round(args.scale * len(data))]
    families = {
        "newton, subsample": {s: snn.NewtonCG(math.ceil(s * len(data))) for s in (0.01, 0.05, 0.1)},
        "newton, lambda": {d: snn.NewtonCG(math.ceil(0.05 * len(data)), damping=d) for d in (0.1, 10)},
        "sgd, rate": {lr: snn.SGD(lr, momentum=0.9) for lr in (0.1, 0.01, 0.001, 0.0001)},
    }

    def run(solver: Any) -> dict[str, Any]:
        return snn.train(
            data, args.net, solver, steps=args.iterations * (5 if solver.name == "sgd" else 1)
        ).result

    folder, results = (
        args.out / f"{args.data.rstrip('/').rpartition('/')[2]}-{len(data)}-{args.iterations}-{args.net}",
        {},
    )
    for family, solvers in families.items():
        for setting, solver in solvers.items():
            results[f"{family} {setting}"] = common.remembered(
                folder / f"{family} {setting}.json", functools.partial(run, solver)
            )
    print(f"{len(data)} images, {args.iterations} iterations; simpleNN used 50000 and 100")
    rows = [
        (name, r["status"], f"{r['seconds']:.0f}", f"{100 * r['test_accuracy']:.1f}")
        for name, r in results.items()
    ]
    say_table(("setting", "status", "seconds", "test accuracy %"), rows)
    common.bar_figure(
        args.out / "sensitivity.png",
        list(results),
        [100 * r["test_accuracy"] for r in results.values()],
        "test accuracy (%)",
    )


if __name__ == "__main__":
    main()
