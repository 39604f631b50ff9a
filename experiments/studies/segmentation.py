"""A whole study of one's own model: a U-Net finds discs among squares, with three solvers and seeds."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import simplenn_jax as snn

SOLVERS = {"adam": snn.Adam, "fast-newton": snn.FastNewton, "newton": snn.NewtonCG}
CASES = [
    {"solver": "adam", "lr": 0.01},
    {"solver": "fast-newton", "batch_size": 32},
    {"solver": "newton", "GNsize": 32},
]


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        skip = nn.relu(nn.Conv(8, (3, 3))(x))
        deep = nn.relu(nn.Conv(16, (3, 3))(nn.max_pool(skip, (2, 2), (2, 2))))
        deep = nn.relu(nn.Conv(8, (3, 3))(deep)).repeat(2, 1).repeat(2, 2)
        return nn.Conv(2, (3, 3))(jnp.concatenate([skip, deep], -1))


def images_and_masks(seed: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    offsets = np.indices((16, 16)) - rng.uniform(3, 13, (2, count, 2, 1, 1))
    disc, square = np.linalg.norm(offsets[0], axis=1) < 3.5, np.abs(offsets[1]).max(1) < 2.5
    return np.float32((disc | square) + rng.normal(0, 0.2, disc.shape))[..., None], np.int32(disc)


def flip(key: jax.Array, image: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.tree.map(lambda a: jnp.where(jax.random.bernoulli(key), a[:, ::-1], a), (image, mask))


def trial(seed: int, out: str, solver: str, steps: int = 40, **options: float) -> object:
    (x, y), (x_val, y_val) = images_and_masks(0, 512), images_and_masks(1, 128)
    start, key = jax.random.split(jax.random.key(seed))
    model, params = snn.wrap(UNet(), UNet().init(start, x[:1]))

    def metrics(params: dict) -> dict:
        found = model(params, x_val).argmax(-1)
        return {"iou": (found & y_val).sum() / (found | y_val).sum()}

    objective, method = snn.Objective(model, "cross-entropy", augment=flip), SOLVERS[solver](**options)
    return snn.fit(
        objective, method, params, x, y, key=key, steps=steps, metrics=metrics, out=out, resume=True
    )


if __name__ == "__main__":
    snn.configure()
    snn.sweep({"seeds": 3, "rank_by": "iou", "best": "max", "cases": CASES}, "results/unet", function=trial)
    snn.plot("results/unet", x="seconds", y="iou", out="results/unet.pdf")
