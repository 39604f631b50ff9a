"""With no options, the result is right."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import simplenn_jax as snn
from simplenn_jax.tasks.classification import Classification
from simplenn_jax.training.logbook import Logbook
from tests.cases import KEY, TINY, stripes
from tests.data import formats
from tests.resnets import write_resnet

pytestmark = pytest.mark.usefixtures("float32")


def test_a_small_set_keeps_the_weight_decay_of_a_large_one():
    rng = np.random.default_rng(0)
    centres, y = rng.integers(40, 216, (10, 6, 6, 1)), np.arange(200) % 10
    train, test = (
        snn.Dataset(np.uint8((centres[y] + 25 * rng.normal(size=(200, 6, 6, 1))).clip(0, 255)), y)
        for _ in "ab"
    )
    net = snn.Network((6, 6, 1), (snn.Conv(8, 3), snn.Relu(), snn.Dense(10)))
    result = snn.train(train, net, test=test, steps=30).result
    assert (result["test_accuracy"] > 0.97, result["settings"]["C"], result["settings"]["GNsize"]) == (
        True,
        2.5,
        200,
    )
    assert [snn.NewtonCG().sample_size(total) for total in (2000, 50_000)] == [256, 2500]


def test_float_targets_are_fitted_without_a_regulariser(as_users_have_it):
    def mlp(params, x):
        for kernel, bias in params[:-1]:
            x = jnp.tanh(x @ kernel + bias)
        return x @ params[-1][0] + params[-1][1]

    rng, x = np.random.default_rng(0), np.linspace(-1, 1, 256, dtype=np.float32)[:, None]
    shapes = (1, 32), (32, 32), (32, 1)
    params = [(np.float32(rng.normal(size=s) / s[0] ** 0.5), np.zeros(s[1], np.float32)) for s in shapes]
    fit = snn.fit(snn.Objective(mlp, devices=1), snn.NewtonCG(), params, x, np.sin(6 * x), key=KEY)
    assert np.mean((mlp(fit.params, x) - np.sin(6 * x)) ** 2) < 1e-5
    with pytest.raises(snn.InputError, match="needs a prior"):
        snn.laplace(snn.Objective(mlp), fit.params, x, np.sin(6 * x), key=KEY)


@pytest.mark.parametrize(
    ("count", "hits", "keep", "kept"),
    [
        (8, [8, 6, 5], "last", 3),
        (8, [7, 7], "last", 2),
        (800, [700, 600, 650], "last", 1),
        (8, [8, 7], "best", 1),
    ],
)
def test_an_earlier_model_wins_only_by_more_than_chance(count, hits, keep, kept):
    logbook = Logbook(0)
    for iteration, right in enumerate(hits, 1):
        merit = Classification(np.arange(2)).merit(np.arange(count) >= right, np.zeros(count, int))
        logbook = logbook.with_record({"iteration": iteration}, iteration, None, merit, keep)
    assert logbook.best == logbook.best_iteration == kept


def test_a_size_of_ours_keeps_the_whole_photo_and_a_given_one_crops(cli, tmp_path):
    write_resnet(tmp_path / "net")
    for seed, part in enumerate(("train", "test")):
        x, y = np.random.default_rng(seed).integers(90, 160, (20, 16, 64, 3), np.uint8), np.arange(20) % 2
        x[:, :, :16] = np.array([(255, 0, 0), (0, 0, 255)])[y, None, None]
        formats.pictures(tmp_path / "wide" / part, x, y)
    flags = ["wide", "--pretrained", "net", "--freeze", "all", "--iter_max", 5, "--json"]
    whole = json.loads(cli("train", *flags, "--out", "whole")[1])
    cropped = json.loads(cli("train", *flags, "--resize", 16, 16, "--out", "cropped")[1])
    assert (whole["test_accuracy"], cropped["test_accuracy"] < 0.8) == (1, True)
    for name, result in (("whole", whole), ("cropped", cropped)):
        assert json.loads(cli("predict", name, "wide", "--json")[1])["accuracy"] == result["test_accuracy"]
        further = snn.train("wide", init=name, freeze="all", steps=0)
        assert further.result["test_accuracy"] == result["test_accuracy"]


def test_a_new_class_does_not_drop_the_old_ones_unasked():
    x, y = stripes()
    old = snn.Model(TINY, jax.device_get(snn.init_params(KEY, TINY)), np.array(["ash", "elm", "oak"]))
    data = snn.Dataset(x / 255, np.array(["ash", "ash", "yew"])[y])
    with pytest.raises(snn.InputError, match="forget elm, oak.*--new_head"):
        snn.train(data, init=old)
    assert snn.train(data, init=old, new_head=True, steps=0).labels.tolist() == ["ash", "yew"]
