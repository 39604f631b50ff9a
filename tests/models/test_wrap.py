import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest

import simplenn_jax as snn
from experiments.races import flax_models, twins
from simplenn_jax.base.trees import by_path, replaced
from simplenn_jax.curvature import factors
from simplenn_jax.models.sites import anatomy
from simplenn_jax.objective.objective import for_inputs, model_of
from simplenn_jax.objective.statistics import with_statistics
from tests.cases import KEY, error, placed, stripes, up_to
from tests.models import modules

pytestmark = pytest.mark.usefixtures("as_users_have_it")
LIBRARIES = ("linen", "nnx", "equinox batch", "equinox ema")


@pytest.mark.parametrize("library", twins.LIBRARIES)
def test_a_twin_has_the_networks_values_and_factors(library):
    blocks = [
        [snn.Conv(c, size, padding=size // 2), snn.Relu(), snn.MaxPool(2)] for c, size in ((3, 5), (4, 3))
    ]
    net, rng = snn.Network((8, 8, 2), (*sum(blocks, []), snn.Dense(3))), np.random.default_rng(0)
    x, y = rng.normal(size=(7, 8, 8, 2)), np.arange(7) % 3
    weights, v = (
        jax.tree.map(lambda p: p + rng.normal(size=p.shape) / 9, snn.init_params(KEY, net)) for _ in "ab"
    )

    def results(model, params, v):
        objective = for_inputs(snn.Objective(model, "cross-entropy", bsize=3, devices=1), params, x)
        found = jax.jit(factors.estimate)(objective, params, placed(objective, x, y), KEY, None)
        product = snn.gauss_newton(objective, params, x, y, jacobian=True)(v)
        return *snn.value_and_grad(objective, params, x, y), product, found

    f, gradient, product, found = results(net, weights, v)
    wanted = f, twins.twin(library, gradient)[1], twins.twin(library, product)[1], found
    for pair in zip(results(*twins.twin(library, weights), twins.twin(library, v)[1]), wanted, strict=True):
        assert error(*pair) < 1e-10


@pytest.mark.parametrize("library", LIBRARIES)
def test_batch_normalisation_is_that_of_our_own_layer(library):
    net = snn.Network(
        (6, 6, 1), (snn.Conv(3, 3, padding=1, bias=False), snn.BatchNorm(), snn.Relu(), snn.Dense(3))
    )
    (model, params, predict), (x, y) = modules.wrapped(library, rate=0.0), stripes(21)
    x, leaves = x / 255, {leaf.size: leaf for leaf in jax.tree.leaves(params["params"]) if leaf.size > 3}
    bias = next(
        leaf
        for path, leaf in by_path(params).items()
        if path.endswith(("Dense_0.bias", "dense.bias", "6.bias"))
    )
    turned = "equinox" in library
    kernel, matrix = (
        (leaves[27].transpose(2, 3, 1, 0), leaves[324].T) if turned else (leaves[27], leaves[324])
    )
    own = replaced(snn.init_params(KEY, net), {"0.kernel": kernel, "3.kernel": matrix, "3.bias": bias})

    ours = snn.Objective(net, C=1, group=4, devices=1)
    theirs = for_inputs(snn.Objective(model, C=1, group=4, bsize=8, devices=up_to(2)), params, x)
    (f, gradient), (twin_f, twin_gradient) = (
        snn.value_and_grad(*pair, x, y, key=KEY) for pair in ((ours, own), (theirs, params))
    )
    assert error(twin_f, f) < 1e-10
    assert (
        error(*(np.sort(np.concatenate(jax.tree.leaves(g), None)) for g in (twin_gradient, gradient))) < 1e-9
    )

    own, params = (
        jax.jit(with_statistics)(o, p, placed(o, x, y), KEY) for o, p in ((ours, own), (theirs, params))
    )
    biased = replaced(own, {"1.variance": own[1].variance * 143 / 144})  # Both libraries keep the biased one.
    assert error(model(params, x), net(biased, x)) < 1e-5
    assert error(predict(model.unwrap(params), x), model(params, x)) < 1e-12


@pytest.mark.parametrize("library", LIBRARIES[:3])
def test_dropout_follows_the_key_and_not_the_chunks(library):
    (model, params, _), (x, y) = modules.wrapped(library, rate=0.5), stripes(8)
    x = np.broadcast_to(x[:1] / 255, x.shape)  # Equal instances, so that the groups cannot matter.

    def f(key, chunk):
        objective = snn.Objective(model, group=2, bsize=chunk, devices=1)
        return float(snn.value_and_grad(objective, params, x, y, key=key)[0])

    assert f(KEY, 2) == pytest.approx(f(KEY, 8), rel=1e-12)
    assert f(KEY, 2) != pytest.approx(f(jax.random.key(1), 2), rel=1e-6)


def test_sites_are_the_same_in_training_where_a_dropout_comes_before_the_pooling():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, deterministic):
            x = nn.Dropout(0.3)(nn.Conv(2, (3, 3))(x), deterministic)
            return nn.Dense(3)(nn.max_pool(x, (2, 2), (2, 2)).reshape(len(x), -1))

    x, y = stripes(5)
    model, params = snn.wrap(Model(), Model().init(KEY, np.float32(x), True), "not deterministic")
    objective = for_inputs(snn.Objective(model, devices=1), params, x := np.float32(x / 255))
    assert len(model_of(objective).sites) == 2
    products = [
        snn.gauss_newton(objective, params, x, y, stored, key=KEY)(params) for stored in (True, False)
    ]
    assert error(*products) < 1e-5


@pytest.mark.parametrize("name", flax_models.MODELS)
def test_every_weight_of_a_real_model_is_found(name, float32):
    module, x = flax_models.MODELS[name](10), jax.ShapeDtypeStruct((2, 8, 8, 3), np.float32)
    shapes = jax.eval_shape(lambda x: module.init(KEY, x, train=False), x)
    model, params = snn.wrap(module, jax.tree.map(lambda s: np.ones(s.shape, s.dtype), shapes), "train")
    found = model_of(for_inputs(snn.Objective(model), params, x))
    assert anatomy(found, params, x.update(shape=x.shape[1:])).others == ()
    assert found.group == (1 if name == "transformer" else 32)


def test_batch_stats_of_a_bare_apply_are_no_weights():
    (_, params, predict), (x, y) = modules.wrapped("linen"), stripes(9)
    fit = snn.fit(snn.Objective(predict, C=1, devices=1), snn.Adam(), params, x / 255, y, key=KEY, steps=2)
    assert error(fit.params["batch_stats"], params["batch_stats"]) == 0 < error(fit.params, params)


def test_mistakes_name_the_mend():
    (x, y), (_, params, _) = stripes(4), modules.wrapped("linen")
    equinox = modules.equinox_module(0.1, "batch")
    cases = {
        "snn.wrap": [
            (modules.Linen().apply, params),
            (lambda m, x: jax.vmap(m)(x), equinox),
            (modules.Nnx(0.1), params),
        ],
        "train_flag": [snn.wrap(modules.Linen(rate), params) for rate in (0.0, 0.1)],
    }
    for mend, pairs in cases.items():
        for model, weights in pairs:
            with pytest.raises(snn.InputError, match=mend):
                snn.value_and_grad(snn.Objective(model), weights, x / 255, y)
    for arguments, mend in (
        ([equinox], "make_with_state"),
        ([modules.Linen()], "module.init"),
        ([len], "takes a"),
    ):
        with pytest.raises(snn.InputError, match=mend):
            snn.wrap(*arguments)


def test_neither_library_is_needed():
    code = (
        "import sys; sys.modules.update(flax=None, equinox=None); from simplenn_jax import wrap, fit, stepper"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
