"""Whether fast-newton holds as depth, the inputs' size, noise, the loss and the first batch vary."""

import simplenn_jax as snn

snn.configure()

from experiments import common
from simplenn_jax.cli.output import percent, say_table


def network(data: snn.Dataset, depth: int = 4, dropout: bool = False) -> snn.Network:
    """A plain stack of `depth` weighted layers, without normalisation or skips."""
    layers: list[snn.Layer] = []
    for place in range(depth - 1):
        layers += [snn.Conv(32, 3, padding=1), snn.Relu(), *[snn.MaxPool(2)] * (place < 2)]
    head = (snn.Dropout(0.3), snn.Dense(64), snn.Relu(), snn.Dropout(0.5)) if dropout else ()
    return snn.Network(data.dim, (*layers, *head, snn.Dense(len(set(data.labels.tolist())))))


def main() -> None:
    options = common.parser("studies.robustness", __doc__)
    options.add_argument("data", nargs="?", default="mnist@5000", help="DATA or DATA@COUNT, with a test part")
    options.add_argument("--seeds", type=int, default=3)
    args = options.parse_args()
    data, losses = common.load(args.data), ("mse", "cross-entropy")
    cases = {
        **{f"depth {depth}": {"net": network(data, depth)} for depth in (2, 4, 8, 20)},
        **{f"inputs up to {size:g}": {"scale": 255 / size} for size in (0.01, 1000)},
        "dropout and shifts": {"net": network(data, dropout=True), "shift": 1},
        **{f"first batch {size}": {"first_batch": size} for size in (32, 256)},
    }

    def least(name: str, loss: str) -> float:
        settings = {"net": network(data), "solver": "fast-newton", "C": 1, "steps": 5, "loss": loss} | cases[
            name
        ]
        return min(snn.train(data, seed=s, **settings).result["test_accuracy"] for s in range(args.seeds))

    rows = []
    for name in cases:
        rows.append((name, *(percent(least(name, loss)) for loss in losses)))
        print(*rows[-1], flush=True)
    say_table(("the least test accuracy of the seeds", *losses), rows)


if __name__ == "__main__":
    main()
