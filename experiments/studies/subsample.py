"""The least subsample that newton should take: several sizes, at equal time, on data that is held out."""

import simplenn_jax as snn

snn.configure()

import jax
import jax.numpy as jnp
import numpy as np

from experiments import common

SIZES = (64, 128, 256, 512, 1024)


def mlp(params: list[tuple[jax.Array, jax.Array]], x: jax.Array) -> jax.Array:
    for kernel, bias in params[:-1]:
        x = jnp.tanh(x @ kernel + bias)
    kernel, bias = params[-1]
    return x @ kernel + bias


def regression_error(size: int, instances: int, seconds: float, seed: int) -> float:
    """The mean squared error on new points, for sin 3x cos 4y on a square."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (instances + 2000, 2)).astype(np.float32)
    y = np.sin(3 * x[:, :1]) * np.cos(4 * x[:, 1:])
    params = [
        (np.float32(rng.normal(size=(inputs, outputs)) / inputs**0.5), np.zeros(outputs, np.float32))
        for inputs, outputs in ((2, 32), (32, 32), (32, 1))
    ]
    problem = snn.Objective(mlp, C=np.inf), snn.NewtonCG(size), params, x[:instances], y[:instances]
    fit = snn.fit(*problem, key=jax.random.key(seed), steps=10**6, time_max=seconds)
    return float(np.mean((mlp(fit.params, x[instances:]) - y[instances:]) ** 2))


def main() -> None:
    options = common.parser("studies.subsample", __doc__)
    options.add_argument("data", nargs="*", help="sets of at least 3,000 images")
    options.add_argument("--instances", type=int, default=2000)
    options.add_argument("--seconds", type=float, default=25)
    args = options.parse_args()
    for size in SIZES:
        errors = [regression_error(size, args.instances, 2, seed) for seed in range(3)]
        print(f"regression, GNsize {size}: median error {np.median(errors):.1e}", flush=True)
    for name in args.data:
        data = snn.load_dataset(name)
        training = snn.Dataset(data.images[: args.instances], data.labels[: args.instances])
        held_out = data[args.instances : args.instances + 3000]
        for size in SIZES[:-1]:
            limits = {"time_max": args.seconds, "steps": 10**6}
            model = snn.train(training, GNsize=size, C=500 / args.instances, **limits)
            figures = f"{model.accuracy(held_out):.1%}, f {model.result['f']:.4f}"
            print(f"{name}, GNsize {size}: {figures}, {len(model.history)} iterations", flush=True)


if __name__ == "__main__":
    main()
