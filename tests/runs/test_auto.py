import functools
import json
import shlex
import time
from pathlib import Path

import numpy as np
import pytest

import simplenn_jax as snn
from experiments.studies import directions
from simplenn_jax.recipes import choosing, rules
from simplenn_jax.recipes.speed import Speed
from simplenn_jax.recipes.symmetry import mirroring_suits
from simplenn_jax.tasks.classification import Classification
from tests.cases import TINY, stripes, write_tiny_files


def chosen(count=1000, dim=(32, 32, 3), classes=10, speed=(50, None), **given):
    images = np.broadcast_to(np.zeros(dim, np.uint8), (count, *dim))
    data = snn.Dataset(images, np.arange(count) % classes, source={})
    further = functools.partial(rules.training_rules, data, Classification.for_data(data), None)
    return {
        c.flag: c.value for c in rules.choices({"flip": False, "devices": 2} | given, Speed(*speed), further)
    }


def test_the_network_grows_with_the_budget_but_not_beyond_the_data():
    by_time = [chosen(10**6, time_max=seconds)["net"] for seconds in (1, 60, 600, 10**6)]
    assert by_time == sorted(set(by_time))
    assert chosen(100, time_max=10**6)["net"] < by_time[-1]


def test_given_flags_are_kept_and_the_others_follow_them():
    free, fixed = chosen(), chosen(flip=True, shift=0, solver="adam", C=3)
    assert (free["mirror"], free["shift"] > 0, fixed["mirror"]) == (False, True, True)
    assert not {"shift", "reflect", "solver", "first_batch", "C"} & set(fixed)


def test_bfloat16_is_chosen_only_where_its_trial_is_fast_enough():
    assert [chosen(speed=(50, rate))["bfloat16"] for rate in (None, 25, 90)] == [False, False, True]
    assert chosen(speed=(50, 90), float64=True)["bfloat16"] is False


def test_mirroring_is_chosen_only_where_it_keeps_the_class():
    sample = snn.load_dataset()
    garments = sample[np.isin(sample.labels, (0, 1, 2, 3))]
    either_way = np.where(
        np.arange(len(garments))[:, None, None, None] % 2, garments.images[:, :, ::-1], garments.images
    )
    assert mirroring_suits(either_way, garments.labels)[0]
    shoes = sample[np.isin(sample.labels, (5, 7, 9))]  # They all point left.
    assert not mirroring_suits(shoes.images, shoes.labels)[0]
    left_or_right = np.concatenate([shoes.images[::2], shoes.images[1::2, :, ::-1]])
    assert not mirroring_suits(left_or_right, np.arange(len(shoes)) < len(shoes[::2]))[0]
    noise = np.random.default_rng(0).integers(0, 256, (200, 9, 35, 1))
    assert not mirroring_suits(noise, np.arange(200) % 2)[0]


@pytest.mark.parametrize(("make", "count"), [(directions.arrows, 600), (directions.one_pair, 1000)])
def test_a_direction_that_pixels_hide_is_found_by_the_probe(make, count):
    data = make(count, 1)
    suits, reason = mirroring_suits(data.images, data.labels)
    assert (suits, reason.endswith(("class 0 for 1", "class 1 for 0"))) == (False, True)


def test_auto_trains_says_why_and_gives_a_command_that_repeats_it(cli, tmp_path):
    data = write_tiny_files(tmp_path)[0]
    status, out, err = cli(
        "auto",
        data,
        "--net",
        "Swift0",
        "--no_flip",
        "--no_calibrate",
        "--epoch_max",
        25,
        "--devices",
        1,
        "--out",
        "a",
        "--json",
    )
    result = json.loads(out)
    assert (status, result["test_accuracy"] > 0.9, result["steps"], result["settings"]["horizon"]) == (
        0,
        True,
        25,
        25,
    )
    assert ("--loss cross-entropy " in err, "--flip" in err) == (True, False)
    command = shlex.split(next(line for line in err.splitlines() if line.startswith("the same run")))[4:]
    assert json.loads(cli(*command, "--json")[1])["params_sha256"] == result["params_sha256"]
    assert cli("reproduce", "a")[0] == 0
    Path("a/checkpoint.safetensors").unlink()
    _, out, err = cli("auto", "--out", "a", "--resume", "--json")
    assert (json.loads(out)["params_sha256"], "the same run" in err) == (result["params_sha256"], False)


def test_auto_stops_early_keeps_its_budget_and_ignores_the_test_part(float32, tmp_path):
    data = snn.Dataset(*stripes(), test=snn.Dataset(*stripes(30, seed=1)))
    ample = snn.auto(data, 1e4, net=TINY, out=tmp_path)
    assert (ample.result["steps"], ample.accuracy(data.test) > 0.9) == (rules.most_steps(61, 64), True)
    without = snn.auto(snn.Dataset(*stripes()), 1e4, net=TINY, calibrate=False)
    assert without.result["params_sha256"] == ample.result["params_sha256"]
    assert (
        snn.auto(data, 1e4, out=tmp_path, resume=True).result["params_sha256"]
        == ample.result["params_sha256"]
    )
    with pytest.warns(snn.InputWarning, match="raise the limit"):
        assert snn.train(data, TINY, time_max=1e-6).result["steps"] == 0


def test_the_budget_counts_all_waiting_but_leaves_time_to_train(float32):
    def dawdle(record):
        time.sleep(0.1)

    result = snn.auto(snn.Dataset(*stripes()), 1, net=TINY, calibrate=False, callback=dawdle).result
    assert 0 < result["iterations"] <= 11
    assert result["seconds"] >= 0.1 * (result["iterations"] - 1)


def test_a_large_set_is_calibrated_on_a_few_of_its_images_and_not_by_a_twin():
    assert [choosing.holding_out({})(count, None) for count in (1999, 2000, 50_000)] == [None, 0.1, 0.01]
    assert choosing.holding_out({"calibrate": False, "estimate": False})(50_000, None) is None
