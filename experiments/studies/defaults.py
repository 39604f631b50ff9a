"""Whether fast-newton's defaults hold away from the problem that they were chosen on."""

import math

import simplenn_jax as snn

snn.configure()

from experiments import common
from simplenn_jax.cli.output import percent, say_table


def main() -> None:
    options = common.parser("studies.defaults", __doc__)
    options.add_argument("data", nargs="?", default="sample", help="DATA or DATA@COUNT, with a test part")
    options.add_argument("--epochs", type=int, default=4)
    args = options.parse_args()
    data = common.load(args.data)
    two = data[data.labels < 2]
    pair = snn.Dataset(two.images, two.labels, data.test[data.test.labels < 2])
    cases = {
        **{f"C = {C}": (data, {"C": C}) for C in (0.001, 0.01, 1, math.inf)},
        "cross-entropy": (data, {"loss": "cross-entropy"}),
        "cross-entropy, C = inf": (data, {"loss": "cross-entropy", "C": math.inf}),
        "CNN_7layers": (data, {"net": "CNN_7layers"}),
        "two classes": (pair, {}),
        "200 images": (data[:200], {}),
        "200 images, C = inf": (data[:200], {"C": math.inf}),
    }
    rows, accuracies = [], []
    for name, (part, settings) in cases.items():
        model = snn.train(
            part, solver="fast-newton", steps=args.epochs * min(10, len(data) // len(part)), **settings
        )
        f = [record["f"] for record in model.history]
        accuracies.append(model.result["test_accuracy"])
        rows.append(
            (
                name,
                model.result["status"],
                len(f),
                *(f"{v:.4g}" for v in (f[0], min(f), f[-1])),
                percent(accuracies[-1]),
            )
        )
    say_table(("case", "status", "epochs", "first f", "least f", "last f", "test accuracy"), rows)
    common.bar_figure(args.out / "defaults.png", list(cases), accuracies, "test accuracy")


if __name__ == "__main__":
    main()
