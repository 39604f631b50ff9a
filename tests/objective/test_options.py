"""Label smoothing, mirrored prediction, bfloat16, and the draws of augmentation."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import simplenn_jax as snn
from simplenn_jax.base.backend import Backend, tracing_for
from tests.cases import KEY, TINY, error, placed, stripes, tiny_problem


@pytest.mark.parametrize("loss", ["mse", "cross-entropy"])
def test_smoothing_is_training_on_smoothed_targets(loss):
    params, x, y = tiny_problem(6)
    targets = optax.smooth_labels(np.eye(3)[y], 0.3)
    smoothed = snn.value_and_grad(snn.Objective(TINY, loss, C=1, smoothing=0.3), params, x, y)
    assert error(smoothed, snn.value_and_grad(snn.Objective(TINY, loss, C=1), params, x, targets)) < 1e-12


def test_a_mirrored_model_predicts_saves_and_exports_the_mean_of_both_images(tmp_path):
    plain, x = snn.Model(TINY, snn.init_params(KEY, TINY), np.arange(3)), stripes(5)[0]
    dataclasses.replace(plain, mirror=True).save(tmp_path / "a.safetensors")
    mirrored, wanted = (
        snn.load_model(tmp_path / "a.safetensors"),
        (plain.scores(x) + plain.scores(x[:, :, ::-1])) / 2,
    )
    assert error(mirrored.scores(x), wanted) < 1e-12
    assert error(mirrored.export().call(x.astype(float)), jax.nn.softmax(wanted)) < 1e-9


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_bfloat16_rounds_products_and_keeps_float32_elsewhere(float32, platform):
    net = snn.Network(
        (8, 8, 2), (snn.Conv(6, 3, padding=1), snn.Tanh(), snn.Conv(6, 3), snn.Tanh(), snn.Dense(3))
    )
    params, y = snn.init_params(KEY, net), np.arange(12) % 3
    x = np.random.default_rng(0).normal(size=(12, 8, 8, 2)).astype(np.float32)
    with tracing_for(Backend(platform)):
        exact, rounded = (
            snn.value_and_grad(snn.Objective(net, C=np.inf, bsize=3, bfloat16=on), params, x, y)
            for on in (False, True)
        )
    assert {leaf.dtype for leaf in jax.tree.leaves(rounded)} == {np.dtype(np.float32)}
    assert 1e-4 < error(rounded[1], exact[1]) < 0.02


def test_training_in_bfloat16_is_as_accurate(float32):
    data = snn.Dataset(*stripes(256))
    exact, rounded = (snn.train(data, TINY, "fast-newton", C=1, steps=8, bfloat16=on) for on in (False, True))
    assert rounded.result["f"] != exact.result["f"] == pytest.approx(rounded.result["f"], rel=0.1)


def test_dropout_does_not_draw_from_the_augmentations_keys():
    @dataclasses.dataclass(frozen=True)
    class Draw(snn.Layer):
        is_random = True

        def apply(self, params, x, run):
            keys = run.fresh_keys()
            return x if keys is None else x - jax.vmap(lambda key: jax.random.uniform(key, x.shape[1:]))(keys)

    def augment(key, image):
        return jax.random.uniform(jax.random.split(key)[1], image.shape)

    net = snn.Network((1, 1, 1), (Draw(), snn.Dense(1)))
    params, x = ((), (jnp.ones((1, 1)), jnp.zeros(1))), np.zeros((20_000, 1, 1, 1))
    f, _ = snn.value_and_grad(snn.Objective(net, C=np.inf, augment=augment), params, x, x[:, 0, 0], key=KEY)
    assert f == pytest.approx(1 / 6, abs=0.006)  # The mean square of two independent draws' difference.


@pytest.mark.parametrize("reflect", [False, True])
def test_augmentation_gives_every_flip_and_shift_and_nothing_else(reflect):
    image = np.arange(1.0, 13).reshape(3, 4, 1)
    found = jax.vmap(snn.Augment(True, 1, reflect), (0, None))(jax.random.split(KEY, 400), image)
    padded = [
        np.pad(a, [(1, 1), (1, 1), (0, 0)], "reflect" if reflect else "constant")
        for a in (image, image[:, ::-1])
    ]
    wanted = {a[i : i + 3, j : j + 4].tobytes() for a in padded for i in range(3) for j in range(3)}
    assert {a.tobytes() for a in np.asarray(found)} == wanted


@pytest.mark.parametrize("alternate", [False, True])
def test_alternating_flips_show_both_sides_in_two_epochs(alternate):
    # The loss is 1 for an image as it is, and 0 for its mirror image.
    x = np.tile(np.array([1.0, 0]).reshape(1, 1, 2, 1), (200, 1, 1, 1))
    augment = snn.Augment(flip=True, alternate=alternate)
    objective = snn.Objective(lambda w, x: w * x[:, 0, 0], C=np.inf, augment=augment)
    data = placed(objective, x, np.zeros(200))

    @jax.jit
    def share(step):
        batch = snn.minibatch(data, KEY, step, 200)
        return snn.value_and_grad(objective, jnp.ones(()), batch, key=jax.random.fold_in(KEY, step))[0]

    shares = np.array([share(jnp.int32(step)) for step in range(5)])
    assert shares == pytest.approx(0.5, abs=0.12)
    assert np.allclose(shares[1:] + shares[:-1], 1) == alternate
