"""The compiled convolutions against NumPy, for each instruction set of this machine.

Small whole numbers are exact in bfloat16 too, and make many ties. Only Winograd's large tile rounds them.
"""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import simplenn_jax as snn
from simplenn_jax.base.backend import Backend, tracing_for
from simplenn_jax.base.compiling import call
from simplenn_jax.kernels import compiled, direct, packing
from simplenn_jax.kernels.linear import equations
from simplenn_jax.kernels.windows import Geometry
from simplenn_jax.store import files
from tests.cases import KEY, TINY, error, stripes, write_tiny_files
from tests.kernels.sets import SETS, backend, each_set, needs_kernels, whole

pytestmark = pytest.mark.usefixtures("float32")
OFF = -1  # The winner where a ReLU is off.


def obvious(x, kernel, bias, g, winners=None):
    """The outputs, the winners, and the gradients of the outputs' product with `whole`."""
    size, stride, padding, pool, rectified = g
    padded = np.pad(x, [(0, 0), (padding,) * 2, (padding,) * 2, (0, 0)])
    rows, columns = (((side - size) // stride + 1) // pool for side in padded.shape[1:3])
    entries = [(i, j) for j in range(pool) for i in range(pool)]

    def under(i, j, a, b):
        """The pixels that the tap (a, b) meets for the entry (i, j) of each window."""
        down, across = (slice(e * stride + t, None, stride * pool) for e, t in ((i, a), (j, b)))
        return lambda images: images[:, down, across][:, :rows, :columns]

    taps = list(np.ndindex(size, size))
    candidates = np.stack([sum(under(*e, *tap)(padded) @ kernel[tap] for tap in taps) for e in entries])
    y = candidates.max(0) + (0 if bias is None else bias)
    if winners is None:
        winners = np.where(rectified & (y <= 0), OFF, candidates.argmax(0))
    dy = whole(*candidates.shape[1:])
    dx, dk = np.zeros_like(padded), np.zeros_like(kernel)
    for number, entry in enumerate(entries):
        part = dy * (winners == number)
        for tap in taps:
            under(*entry, *tap)(dx)[...] += part @ kernel[tap].T
            dk[tap] += np.einsum("nhwc,nhwk->ck", under(*entry, *tap)(padded), part)
    dx = dx[:, padding : padding + x.shape[1], padding : padding + x.shape[2]]
    return np.maximum(y, 0) if rectified else y, winners, dx, dk, (dy * (winners != OFF)).sum((0, 1, 2))


@each_set
@hypothesis.settings(max_examples=40)
@hypothesis.given(
    images=st.integers(1, 19),
    sides=st.tuples(st.integers(1, 11), st.integers(1, 11)),
    channels=st.tuples(*[st.sampled_from([1, 3, 6, 16, 18, 34, 48, 70])] * 2),
    size=st.integers(1, 5),
    stride=st.integers(1, 3),
    padding=st.integers(0, 3),
    pool=st.integers(1, 3),
)
@hypothesis.example(images=7, sides=(40, 36), channels=(34, 6), size=3, stride=1, padding=1, pool=2)
def test_a_convolution_and_its_derivatives(name, images, sides, channels, size, stride, padding, pool):
    check_convolution(name, images, sides, channels, size, stride, padding, pool)


@each_set
@hypothesis.settings(max_examples=25)
@hypothesis.given(
    images=st.integers(1, 19),
    sides=st.tuples(st.integers(2, 13), st.integers(2, 13)),
    inputs=st.sampled_from([1, 3, 5, 7, 8, 10, 14, 16, 22, 48]),
    outputs=st.sampled_from([1, 3, 16, 18, 64, 70, 130]),
    size=st.sampled_from([3, 5]),
    padding=st.integers(0, 3),
)
@hypothesis.example(images=2, sides=(7, 140), inputs=18, outputs=6, size=3, padding=1)
def test_the_kernels_that_visit_only_the_winners(name, images, sides, inputs, outputs, size, padding):
    check_convolution(name, images, sides, (inputs, outputs), size, 1, padding, 2)


@each_set
@hypothesis.settings(max_examples=25)
@hypothesis.given(
    images=st.integers(1, 21),
    sides=st.tuples(st.integers(1, 15), st.integers(1, 15)),
    channels=st.tuples(*[st.sampled_from([8, 9, 16, 22, 48, 70])] * 2),
    padding=st.integers(0, 2),
    pool=st.integers(1, 2),
)
@hypothesis.example(images=37, sides=(2, 2), channels=(18, 50), padding=1, pool=2)  # The small tile.
@hypothesis.example(images=3, sides=(2, 91), channels=(10, 10), padding=1, pool=1)
@hypothesis.example(images=11, sides=(7, 8), channels=(100, 130), padding=1, pool=2)  # A large kernel.
@hypothesis.example(images=17, sides=(5, 6), channels=(262, 258), padding=1, pool=1)  # One in parts.
@hypothesis.example(images=17, sides=(2, 2), channels=(522, 134), padding=1, pool=2)
def test_winograds_method(name, images, sides, channels, padding, pool):
    check_convolution(name, images, sides, channels, 3, 1, padding, pool)


def check_convolution(name, images, sides, channels, size, stride, padding, pool):
    hypothesis.assume(min(sides) + 2 * padding >= size + (pool - 1) * stride)
    x, kernel = whole(images, *sides, channels[0]), whole(size, size, *channels)
    # Half of the cases have a ReLU. A bias keeps its input away from zero, where rounding would decide.
    g = Geometry(size, stride, padding, pool, rectified=images % 2 == 1)
    bias = whole(channels[1]) + 0.5 if g.rectified or sides[0] % 2 else None

    def convolution(x, kernel, bias):
        return direct.convolution(x, kernel, bias, None, g)[0]

    def everything(x, kernel, bias):
        y, push = jax.linearize(convolution, x, kernel, bias)
        kept = [leaf for leaf in jax.tree.leaves(push) if leaf.dtype == np.int8 and leaf.size]
        winners = kept[0] if kept else jnp.zeros(y.shape, np.int8)
        # The outputs are linear in the weights, for given winners.
        again = push(jnp.zeros_like(x), kernel, bias)
        gradients = jax.linear_transpose(push, x, kernel, bias)(whole(*y.shape))
        return winners, y, again, convolution(x, kernel, bias), *jax.tree.leaves(gradients)

    winners, *found = call(everything, x, kernel, bias, backend=backend(name))
    may_round = (size, stride) == (3, 1) and min(channels) >= 8 and max(sides) + 2 * padding > 4
    # Rounding may split a tie. Any of the largest entries may win, and the gradients must follow it.
    y, right_winners, *gradients = obvious(x, kernel, bias, g, np.asarray(winners) if may_round else None)
    np.testing.assert_array_equal(winners, right_winners)
    tolerance = (0.025 if name == "avx512bf16" else 3e-6) * may_round
    for ours, theirs in zip(found, (y, y, y, *gradients[: 2 + (bias is not None)]), strict=True):
        assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)
        assert np.abs(ours - theirs).max() <= 3 * tolerance * np.abs(theirs).max()


@needs_kernels
def test_every_transformation_composes_and_an_export_takes_the_plain_form():
    net = snn.Network(
        (6, 6, 1),
        (
            *(snn.Conv(6, 3, 1, 1), snn.MaxPool(2), snn.BatchNorm(), snn.Relu()),
            *(snn.Conv(4, 2, 1, 1), snn.Relu(), snn.MaxPool(3, 2, padding=1)),
            *(snn.Conv(2, 1), snn.BatchNorm(running=True), snn.Gelu(), snn.Dense(2)),
        ),
    )
    params, x = snn.init_params(KEY, net), np.float32(stripes(4)[0] / 255)

    def loss(params, x):
        model = net.in_groups(2)
        return jnp.sum(jnp.sin(model.scores(model.prepare(params), x, jax.random.split(KEY, 4))))

    def everything(params, x):
        gradient = jax.grad(loss)
        forward_over_reverse = jax.jvp(lambda p: gradient(p, x), (params,), (params,))[1]
        reverse_over_reverse = jax.vjp(gradient, params, x)[1](params)
        return (
            forward_over_reverse,
            reverse_over_reverse,
            jax.vmap(gradient, (None, 0))(params, jnp.stack([x, 1 - x])),
        )

    ours, plain = (call(everything, params, x, backend=Backend("cpu", kernels=k)) for k in ("auto", "xla"))
    assert max(map(error, ours, plain)) < 1e-3
    assert "simplenn_largest" in jax.jit(loss).lower(params, x).as_text()
    exported = jax.export.export(jax.jit(jax.grad(loss)))(params, x)
    assert error(exported.call(params, x), jax.grad(loss)(params, x)) < 1e-4


@needs_kernels
def test_no_empty_array_enters_the_loop_over_chunks():
    # One would crash the compiler of jaxlib 0.11.
    net = snn.preset("Swift4", (32, 32, 3))
    params, x = snn.init_params(KEY, net), np.ones((32, 32, 32, 3), np.float32)
    objective = snn.Objective(net, group=16, bsize=32, devices=1)
    y = np.arange(32) % 10
    traced = jax.make_jaxpr(lambda p: snn.gauss_newton(objective, p, x, y, False, key=KEY)(p))(params)
    loops = [each for each in equations(traced.jaxpr) if each.primitive.name == "shard_map"]
    assert "compiled_block" in str(traced)
    assert min(operand.aval.size for loop in loops for operand in loop.invars) > 0


@each_set
def test_a_nan_is_never_pooled_away_and_only_bfloat16_rounds(name):
    x = np.ones((1, 2, 2, 6), np.float32) + 2**-10
    with tracing_for(backend(name)):
        y, _ = direct.convolution(x, np.ones((1, 1, 6, 2), np.float32), None, None, Geometry(1, 1, 0, 1))
        assert (y == 6).all() == (name == "avx512bf16")
        for place in np.ndindex(2, 2):
            spoilt = jnp.asarray(x).at[0, *place].set(np.nan)
            y, _ = direct.convolution(spoilt, whole(1, 1, 6, 2), None, None, Geometry(1, 1, 0, 2, True))
            assert np.isnan(y).all()
            assert np.isnan(snn.maxpooling(spoilt, 2)).all()


@needs_kernels
def test_a_loop_packs_its_kernels_once_and_gets_the_same_bits(monkeypatch):
    layers = snn.Conv(16, 1), snn.Conv(32, 2, 2), snn.Relu(), snn.Dense(2)
    net, (x, y) = snn.Network((6, 6, 1), layers), stripes(6)
    params, x = snn.init_params(KEY, net), np.float32(x / 255)
    objective = snn.Objective(net, bsize=2, devices=1, bfloat16="avx512bf16" in SETS)
    if not objective.bfloat16:  # Only bfloat16 makes a packed kernel smaller.
        monkeypatch.setattr(packing, "_is_worth_keeping", lambda each: each.primitive in packing._PURPOSES)

    def product_and_its_transpose():
        def both(v):
            product = snn.gauss_newton(objective, params, x, y % 2, False)
            return product(v), jax.linear_transpose(product, v)(v)[0]

        jax.clear_caches()
        lowered = jax.jit(both).lower(params)
        return lowered.as_text().count("simplenn_packed"), lowered.compile()(params)

    packings, (product, transposed) = product_and_its_transpose()
    monkeypatch.setattr(packing, "_is_worth_keeping", lambda equation: False)
    none, (plain, _) = product_and_its_transpose()
    assert packings > 0 == none
    assert error(product, plain) == 0
    assert error(transposed, product) < 0.02


@needs_kernels
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shapes": ((1, 9, 4, 2),)}, "outputs' shape"),
        ({"stride": 0}, "geometry"),
        ({"pool": 2, "shapes": ((1, 2, 2, 2),)}, "winners' shape"),
        ({"instructions": 9}, "lacks its instructions"),
        ({"bias": whole(3)}, "bias's shape"),
        ({"packed": [np.zeros(3, np.uint32)]}, "packed kernel's size"),
    ],
)
def test_a_handler_refuses_what_it_does_not_cover(change, cause):
    static = {"instructions": 1, "stride": 1, "padding": 0, "pool": 1, "rectified": False}
    static |= {"shapes": ((1, 4, 4, 2),)} | change
    weights, packed = (whole(1, 1, 2, 2), static.pop("bias", whole(2))), static.pop("packed", [])
    with pytest.raises(Exception, match=cause):
        np.asarray(
            direct.outputs.bind(whole(1, 4, 4, 2), *weights, np.zeros(0, np.int8), *packed, **static)[0]
        )


@needs_kernels
def test_a_run_records_its_kernels_and_reproduce_names_a_difference(cli, tmp_path, monkeypatch):
    flags = [*write_tiny_files(tmp_path), "--iter_max", 2]
    for choice in ("auto", "xla"):
        assert cli("train", *flags, "--kernels", choice, "--out", choice)[0] == 0
    assert [files.read_if_there(run, files.CONFIG)["backend"]["kernels"] for run in ("auto", "xla")] == [
        SETS[-1],
        "xla",
    ]
    assert error(snn.load_model("auto").params, snn.load_model("xla").params) < 1e-3
    assert snn.reproduce("auto").identical
    monkeypatch.setattr(compiled, "library", lambda: None)
    assert snn.reproduce("auto").changes == [f"the set of kernels was {SETS[-1]}, and is now xla"]
    with pytest.raises(snn.InputError, match="were not built"):
        snn.train(snn.Dataset(*stripes()), TINY, kernels="compiled")
