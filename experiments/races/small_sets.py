"""`auto` against scikit-learn's logistic regression on small sets, with a fifth held out."""

import statistics
from pathlib import Path

import simplenn_jax as snn

snn.configure()

from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from experiments import common
from simplenn_jax.cli.output import percent, say_table


def main() -> None:
    options = common.parser("races.small_sets", __doc__)
    options.add_argument("data", nargs="+")
    options.add_argument("--seconds", type=float, default=30)
    options.add_argument("--seeds", type=int, default=3)
    args, rows = options.parse_args(), []
    for spec in args.data:
        found = []
        for seed in range(args.seeds):
            data, held = common.load(spec).split(0.2, seed)
            x, x_held = (part.images.reshape(len(part), -1) for part in (data, held))
            peer = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000)).fit(x, data.labels)
            model = snn.auto(data, args.seconds, seed=seed)
            found.append((model.accuracy(held), peer.score(x_held, held.labels), model.result["seconds"]))
        ours, theirs, seconds = zip(*found, strict=True)
        cells = [f"{percent(statistics.fmean(a))} ({', '.join(map(percent, a))})" for a in (ours, theirs)]
        rows.append((Path(spec).name, *cells, f"{statistics.fmean(seconds):.0f}"))
    say_table(("data", "auto", "logistic regression", "auto's seconds"), rows)


if __name__ == "__main__":
    main()
