import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

import simplenn_jax as snn
from simplenn_jax.solvers.sampling import shuffled_at, stream
from tests.cases import KEY, linear, placed


@hypothesis.settings(max_examples=5)
@hypothesis.given(st.integers(1, 70), st.integers(1, 80))
def test_an_epoch_of_minibatches_has_each_instance_once(total, size):
    data, steps = placed(snn.Objective(linear), np.arange(total), np.zeros(total)), -(-total // size)
    draw = jax.jit(lambda step: snn.minibatch(data, KEY, step, size))
    for epoch in range(2):
        batches = [draw(np.int32(epoch * steps + step)) for step in range(steps)]
        assert sorted(np.concatenate([np.asarray(b.x)[np.asarray(b.ids) >= 0] for b in batches])) == [
            *range(total)
        ]


def test_the_shuffle_sends_neighbours_anywhere_independently():
    pairs = jax.vmap(lambda epoch: shuffled_at(KEY, epoch, jnp.array([3, 4]), 10))(jnp.arange(9000))
    counts = np.bincount(np.asarray(pairs) @ [10, 1], minlength=100).reshape(10, 10)
    assert scipy.stats.chisquare(counts[~np.eye(10, dtype=bool)]).pvalue > 0.01


def test_each_purpose_and_step_has_its_own_stream():
    keys = [stream(KEY, purpose, step) for purpose in ("order", "noise", "curvature") for step in range(3)]
    assert len({jax.random.key_data(key).tobytes() for key in keys}) == 9
