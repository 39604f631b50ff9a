"""The exact head, and the estimate of a model's quality."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import scipy.stats

from simplenn_jax.data.groups import group_numbers
from simplenn_jax.models.network.layer import Weights
from simplenn_jax.tasks import heads
from simplenn_jax.tasks.classification import Classification
from simplenn_jax.tasks.estimate import estimate_of
from simplenn_jax.tasks.multilabel import Multilabel
from simplenn_jax.tasks.regression import Regression
from simplenn_jax.tasks.task import Units


def obvious_head(features, values, weights, C, start):
    x = np.column_stack([features, np.ones(len(features))])
    curvature = x.T @ (weights[:, None] * x) + np.eye(x.shape[1]) / (2 * C)
    return start + np.linalg.solve(curvature, x.T @ (weights[:, None] * (values - x @ start)))


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    st.integers(2, 40), st.integers(1, 30), st.sampled_from([2, 5, 1000]), st.sampled_from([None, 0.01, 100])
)
def test_left_out_outputs_are_those_of_really_leaving_each_group_out(count, width, most_groups, C):
    rng = np.random.default_rng([count, width])
    features, values = rng.normal(1, 1, (count, width)), rng.normal(size=(count, 3))
    weights, groups = rng.uniform(0.5, 2, count), rng.integers(most_groups, size=count)
    start = rng.normal(size=(width + 1, 3))
    found = heads.solved(features, values, weights, groups, C, Weights(start[:-1], start[-1]))
    np.testing.assert_allclose(
        np.vstack(found.weights), obvious_head(features, values, weights, found.C, start), atol=1e-7
    )
    for out in (groups == group for group in set(groups)):
        head = obvious_head(features[~out], values[~out], weights[~out], found.C, start)
        np.testing.assert_allclose(found.left_out[out], features[out] @ head[:-1] + head[-1], atol=1e-5)


@pytest.mark.parametrize("noise", [0.1, 3])
def test_the_chosen_c_is_near_the_best_for_new_instances(noise):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 60))
    y = x @ rng.normal(size=(60, 4)) / 8 + noise * rng.normal(size=(3000, 4))

    def new_error(C):
        kernel, bias = heads.solved(x[:90], y[:90], np.ones(90), np.arange(90), C).weights
        return np.mean((x[90:] @ kernel + bias - y[90:]) ** 2)

    errors = [new_error(C) for C in np.logspace(-5, 2, 15)]
    assert new_error(None) < 1.05 * min(errors) < max(errors) / 1.5


@hypothesis.given(
    st.lists(st.tuples(st.sampled_from(["", "a", "b", "c"]), st.integers(0, 9)), min_size=1, max_size=12)
)
def test_groups_and_copies_are_joined_through_one_another(pairs):
    groups, digests = map(np.array, zip(*pairs, strict=True))
    linked = (digests[:, None] == digests) | ((groups[:, None] == groups) & (groups != ""))
    reached = np.linalg.matrix_power(linked, len(pairs))
    assert group_numbers(groups, len(pairs), digests).tolist() == reached.argmax(1).tolist()


def test_independent_instances_get_clopper_and_pearsons_interval():
    for right in (0, 37, 50):
        decisions = np.int32(np.arange(50) >= right)
        found = estimate_of(
            Classification(np.arange(2)), decisions, np.zeros(50, int), np.arange(50), "validation"
        )
        exact = scipy.stats.binomtest(right, 50).proportion_ci()
        assert [found[key] for key in ("value", "low", "high")] == pytest.approx(
            [right / 50, *exact], abs=0.002
        )
    left_out = estimate_of(Classification(np.arange(2)), decisions, decisions, np.arange(50), "leave-one-out")
    assert left_out["low"] == pytest.approx(0.025 ** (1.75 / 50))
    assert estimate_of(Classification(np.arange(2)), decisions, decisions, np.zeros(50), "validation") is None


def classes(rng, count):
    return Classification(np.arange(2)), np.int32(rng.random(count) < 0.1), np.zeros(count, int)


def tags(rng, count):
    targets = np.where(rng.random((count, 3)) < 0.4, 1, -1)
    return Multilabel(np.arange(3)), targets * np.where(rng.random((count, 1)) < 0.15, -1, 1), targets


def numbers(rng, count):
    targets = rng.normal(size=(count, 1))
    return (
        Regression(np.arange(1), units=Units((0,), (1,))),
        targets + rng.laplace(0, 0.3, (count, 1)),
        targets,
    )


@pytest.mark.parametrize("copies", [1, 5])
@pytest.mark.parametrize("draw", [classes, tags, numbers])
def test_the_interval_holds_the_truth_and_is_no_wider_than_it_must_be(draw, copies):
    rng = np.random.default_rng(0)
    task, *large = draw(rng, 100_000)
    truth, found = task.figures(*large)[task.metrics[0].name], []
    for _ in range(60):
        decisions, targets = (array.repeat(copies, 0) for array in draw(rng, 60)[1:])
        found.append(estimate_of(task, decisions, targets, np.arange(60).repeat(copies), "validation"))
    assert sum(each["low"] <= truth <= each["high"] for each in found) >= 53
    assert np.median([each["high"] - each["low"] for each in found]) < 6 * np.std(
        [each["value"] for each in found]
    )
