import json
import sys
import tomllib

import jax
import numpy as np
import pytest

import simplenn_jax as snn
from experiments import common
from experiments.costs.memory import DEEP
from simplenn_jax.base import compiling, emitters, machine
from simplenn_jax.base.sizes import parse_size
from simplenn_jax.config.config import configured
from simplenn_jax.curvature.footprint import footprint
from simplenn_jax.kernels.compiled import why_missing
from simplenn_jax.models.network.description import build
from simplenn_jax.models.network.network import param_shapes
from simplenn_jax.training import peak, plan
from simplenn_jax.training.peak import Workload
from tests.cases import TINY

pytestmark = pytest.mark.usefixtures("float32")
CNN = snn.preset("CNN_4layers", (28, 28, 1))


def test_timls_totals_for_a_network_counted_by_hand():
    report = snn.memory_report(TINY, chunk=10)
    outputs, weights = [36, 108, 108, 27, 3], (27 + 3) + (81 + 3)
    assert [layer["forward_bytes"] for layer in report["layers"]] == [40 * size for size in outputs]
    assert [layer["flops"] for layer in report["layers"]][1::3] == [2 * 108 * 9, 2 * 27 * 3]
    assert (report["forward_bytes"], report["params_bytes"]) == (40 * sum(outputs), 4 * weights)
    assert (report["backward_bytes"], report["pool_bytes"]) == (40 * sum(outputs[1:]) + 4 * weights, 40 * 216)
    assert sum(report["parts"].values()) == report["peak_bytes"]


def test_the_pool_holds_the_input_and_a_raw_batch():
    assert snn.memory_report(snn.Network((10, 10, 1), (snn.Dense(2),)), chunk=3)["pool_bytes"] == 3 * 100 * (
        4 + 1
    )


@pytest.mark.parametrize(("product", "field"), [("stored", "stored"), ("linearised", "residuals")])
def test_the_footprint_is_what_a_product_really_keeps(product, field):
    objective, params = snn.Objective(CNN, bsize=8, devices=1), param_shapes(CNN)
    x, y = np.zeros((16, 28, 28, 1), np.float32), np.zeros(16, int)
    kept = jax.eval_shape(
        lambda p: snn.gauss_newton(objective, p, x, y, product=product).args[0].kept, params
    )
    real = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(kept)) / 16
    assert getattr(
        footprint(CNN, params, jax.ShapeDtypeStruct((28, 28, 1), np.uint8)), field
    ) == pytest.approx(real, rel=0.01)


@pytest.mark.skipif(bool(why_missing()), reason="the figures are those of the compiled kernels")
@pytest.mark.parametrize(
    ("solver", "measured_mb"), [(snn.NewtonCG(512, CGmax=2), 1734), ("fast-newton", 604), ("adam", 479)]
)
def test_thirty_convolutions_are_predicted_within_15_percent(solver, measured_mb):
    # `python -m experiments.costs.memory --deep` measures these peaks.
    net = build(tomllib.loads(DEEP) | {"input": [28, 28, 1]})
    report = snn.memory_report(net, solver, 1024, steps=1, devices=2, memory="8GB")
    assert report["peak_bytes"] == pytest.approx(measured_mb * 2**20, rel=0.15)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the emitters are a CPU's")
def test_configure_turns_off_the_newer_emitters():
    # They wrap each lone operation in a fusion. This fails once a JAX ignores our flag.
    program = jax.jit(jax.lax.neg).lower(np.ones(64, np.float32)).compile().as_text()
    assert ("negate(" in program, "fusion(" in program, emitters.newer_in_use()) == (True, False, False)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the figures are a CPU's")
@pytest.mark.parametrize(("jaxlib", "unconfigured_mb"), [("0.10.2", 560), ("0.11.2", 920)])
def test_the_newer_emitters_are_predicted_where_only_configure_avoids_them(
    monkeypatch, jaxlib, unconfigured_mb
):
    def megabytes(flags):
        monkeypatch.setenv("XLA_FLAGS", " ".join(flags))
        solver = snn.NewtonCG(512, CGmax=2, product="linearised")
        return snn.memory_report(CNN, solver, 1024, devices=2, kernels="xla")["peak_bytes"] / 2**20

    monkeypatch.setattr(emitters.importlib.metadata, "version", lambda name: jaxlib)
    assert megabytes(emitters.process_flags()) == pytest.approx(560, rel=0.15)
    assert megabytes([]) == pytest.approx(unconfigured_mb, rel=0.15)


def test_the_second_stage_counts_only_if_the_run_reaches_it():
    def factors(solver, epochs):  # 1,024 images are one batch from epoch 28 on.
        return snn.memory_report(CNN, solver, 1024, steps=epochs)["parts"]["curvature"]

    assert (
        factors("fast-newton", 27)
        == factors(snn.FastNewton(horizon=999), 99)
        == 0
        < factors("fast-newton", 28)
    )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the figures are a CPU's")
def test_the_budget_covers_the_twin_that_calibrates(cli):
    plain = snn.memory_report(CNN, "adam", 60_000, chunk=8, low_memory=True)
    budget = round(plain["most_bytes"] / (1 - plan.MARGIN)) + 2**20
    twinned = snn.memory_report(CNN, "adam", 60_000, chunk=8, calibrate=True, memory=budget)
    assert twinned["most_bytes"] > plain["most_bytes"] + 2 * 48_000 * 784
    assert "give --val" in twinned["advice"]
    flags = "--solver", "adam", "--dim", 28, 28, 1, "--instances", 60_000, "--calibrate", "--memory", budget
    assert ["does not fit" in cli("memory", *flags, *val)[1] for val in ((), ("--val", 0.1))] == [True, False]


def test_a_smaller_budget_takes_a_leaner_plan_and_then_none():
    ample, tight, hopeless = (
        snn.memory_report(CNN, instances=200_000, memory=m) for m in ("4GB", "1.1GB", "100MB")
    )
    assert [(r["product"], r["fits"]) for r in (ample, tight)] == [("stored", True), ("recomputed", True)]
    assert (tight["peak_bytes"] < 1.1 * 2**30, hopeless["fits"]) == (True, False)
    assert "the limit is 100 MB" in hopeless["advice"]
    fixed = snn.memory_report(CNN, snn.NewtonCG(product="stored"), instances=200_000, memory="1.1GB")
    assert "lower --GNsize" in fixed["advice"]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only CPU products leave a backlog")
def test_the_backlog_is_predicted_and_avoided_where_it_may_not_fit(monkeypatch):
    def report(CGmax, kernels="xla", **options):
        solver = snn.NewtonCG(CGmax=CGmax)
        return snn.memory_report(CNN, solver, 60_000, memory="2GB", kernels=kernels, **options)

    monkeypatch.setattr(peak, "usable_cores", jax.device_count)
    short, long, forced = report(30), report(1000), report(30, low_memory=True)
    assert [(r["product"], r["low_memory"]) for r in (short, long)] == [("stored", False), ("stored", True)]
    assert forced["peak_bytes"] == long["peak_bytes"] < short["peak_bytes"] - 2**27
    if not why_missing():  # Our own kernels leave none.
        assert report(30, "compiled")["peak_bytes"] < short["peak_bytes"] - 2**27
    monkeypatch.setattr(peak, "usable_cores", lambda: jax.device_count() + 1)
    assert report(1000)["low_memory"] is False


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only CPU products leave a backlog")
@pytest.mark.parametrize("low_memory", [False, True])
def test_low_memory_reaches_every_program(monkeypatch, low_memory):
    programs, compile_ = [], compiling._compile
    monkeypatch.setattr(compiling, "_compile", lambda *a: programs.append(compile_(*a)) or programs[-1])
    objective = snn.Objective(lambda w, x: x @ w, devices=1, low_memory=low_memory)
    w, x = np.eye(128, dtype=np.float32), np.ones((64, 128), np.float32)
    snn.value_and_grad(objective, w, x, x)
    snn.gauss_newton(objective, w, x, x)(w)
    snn.fit(objective, snn.SGD(), w, x, x, key=jax.random.key(0), steps=1)
    fast = sum("__ynn_fusion" in program.as_text() for program in programs)
    assert fast == 0 if low_memory else fast >= 4


@pytest.mark.skipif(
    sys.platform != "linux" or jax.default_backend() != "cpu", reason="it counts the mappings of CPU kernels"
)
def test_old_programs_give_up_their_mappings_before_none_is_left(monkeypatch):
    def double(x):
        return 2 * x

    first = compiling.executable(double, np.ones(1))
    for size in range(2, 30):
        compiling.executable(double, np.ones(size))
    before = machine.share_of_mappings()
    monkeypatch.setattr(compiling, "share_of_mappings", lambda: 0.51)
    assert compiling.executable(double, np.ones(1)) is first  # The core forgets nothing.
    compiling.make_room()
    assert compiling.call(double, np.ones(30)).sum() == 60
    assert (compiling._compile.cache_info().currsize, machine.share_of_mappings() < before) == (1, True)
    assert first(np.ones(1)).sum() == 2


def test_data_larger_than_an_accelerator_is_streamed(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(plan, "free_budget", lambda: 2**31)

    def streams(count):
        work = Workload(count, jax.ShapeDtypeStruct((6, 6, 1), np.uint8))
        config = configured({"solver": "adam", "devices": 1})
        return plan.planned(config, TINY, param_shapes(TINY), work).config.hardware.stream

    assert [streams(10**6), streams(5 * 10**7)] == [False, True]


@pytest.mark.parametrize(
    ("text", "size"), [("2GB", 2**31), ("1.5 gib", 3 * 2**29), ("800m", 800 * 2**20), (4096, 4096)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.skipif(
    sys.platform != "linux" or jax.default_backend() != "cpu", reason="it reads Linux's figure"
)
def test_a_real_run_takes_the_memory_that_was_predicted(tmp_path):
    """Half of it is the stored Jacobian, so a wrong figure for that would show."""
    flags = ["--GNsize", 2500, "--CGmax", 1, "--iter_max", 1, "--devices", 2, "--out", tmp_path / "a"]
    measured = common.simplenn("train", *flags, env={"XLA_FLAGS": ""}).peak_bytes
    predicted = json.loads((tmp_path / "a/config.json").read_text())["predicted_peak_bytes"]
    assert measured == pytest.approx(predicted, rel=0.2)
