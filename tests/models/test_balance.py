import hypothesis
import jax
import numpy as np

import simplenn_jax as snn
from simplenn_jax.models.network.layer import LAYER_TYPES
from simplenn_jax.models.network.network import param_shapes
from tests import oracle
from tests.cases import error, flat
from tests.networks import EVERY_LAYER, networks, random_like

HOMOGENEOUS = snn.Network(
    (8, 7, 2),
    (
        *(
            snn.Conv(3, 3, padding=1),
            snn.Relu(),
            snn.MaxPool(2),
            snn.Rescale((1, 2, 3)),
            snn.Conv(4, 2, bias=False),
            snn.AvgPool(2, 1),
        ),
        *(snn.Dropout(), snn.Conv(5, 1), snn.GlobalAvgPool(), snn.Dense(4), snn.Relu(), snn.Dense(2)),
    ),
)
FLATTENED = snn.Network((5, 4, 1), (snn.Conv(3, 2), snn.Relu(), snn.Dense(2)))


def test_the_example_holds_every_homogeneous_layer_type():
    assert {type(layer) for layer in HOMOGENEOUS.layers} >= {
        t for t in LAYER_TYPES.values() if t.homogeneous and t.__module__.startswith("simplenn_jax")
    }


@hypothesis.settings(max_examples=4)
@hypothesis.given(networks())
@hypothesis.example(HOMOGENEOUS)
@hypothesis.example(FLATTENED)
@hypothesis.example(EVERY_LAYER)
def test_balancing_keeps_the_function_and_never_raises_the_norm(net):
    rng = np.random.default_rng(0)
    before = [random_like(param_shapes(net, np.float64), rng) for _ in range(2)]
    x, after = rng.normal(size=(3, *net.input_shape)), jax.jit(net.balanced)(*before)
    forward = jax.jit(lambda params: oracle.forward(net.layers, params, x))
    assert error(list(map(forward, after)), list(map(forward, before))) < 1e-12
    assert np.linalg.norm(flat(after[0])) <= np.linalg.norm(flat(before[0]))


def test_repeated_balancing_equalises_each_channels_norms():
    params = random_like(param_shapes(FLATTENED, np.float64), np.random.default_rng(0))
    (kernel, bias), _, (following, _) = jax.lax.fori_loop(
        0, 40, lambda _, p: FLATTENED.balanced(p)[0], params
    )
    incoming = (kernel**2).sum((0, 1, 2)) + bias**2
    assert error(incoming, (following.reshape(4, 3, 3, 2) ** 2).sum((0, 1, 3))) < 1e-6
