import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import simplenn_jax as snn
from simplenn_jax.models.terms import bundled
from tests.cases import error, flat

pytestmark = pytest.mark.usefixtures("as_users_have_it")
T = np.linspace(0, 1, 25)
NET = {"w": np.linspace(-2, 2, 6), "b": np.linspace(1, -1, 6) ** 2, "v": np.full(6, 0.1)}


def u(params, t):
    return jnp.tanh(params["w"] * t + params["b"]) @ params["v"]


def equation(params, t):
    return jax.grad(u, 1)(params, t) + params["rate"] * u(params, t)


def misfit(params, pair):
    return u(params, pair["t"]) - pair["u"]


TERMS = {"equation": (equation, T), "data": (misfit, {"t": T[::8], "u": np.exp(-1.5 * T[::8])})}


def parts(params):
    return {
        f"f_{name}": jnp.mean(jax.vmap(function, (None, 0))(params, data) ** 2)
        for name, (function, data) in TERMS.items()
    }


def test_an_inverse_problem_is_solved_with_each_terms_part_recorded_and_resumes_to_the_bit(tmp_path):
    start, options = NET | {"rate": 1}, {"val": TERMS, "metrics": parts_under_other_names}
    whole = snn.least_squares(TERMS, start, steps=40, **options)
    assert whole.params["rate"] == pytest.approx(1.5, abs=1e-5)
    for record in whole.history[:9]:
        assert [record["f_equation"], record["f_data"], record["val_loss"]] == pytest.approx(
            [record["own_f_equation"], record["own_f_data"], record["f"]], rel=1e-8
        )
        assert record["f"] == pytest.approx(record["f_equation"] + record["f_data"], rel=1e-8)
    snn.least_squares(TERMS, start, steps=7, out=tmp_path, **options)
    resumed = snn.least_squares(TERMS, start, steps=40, out=tmp_path, resume=True, **options)
    np.testing.assert_array_equal(flat(resumed.params), flat(whole.params))
    with pytest.raises(snn.InputError, match="the model is another"):
        snn.least_squares(TERMS | {"equation": (u, T)}, start, steps=41, out=tmp_path, resume=True)


def parts_under_other_names(params):
    return {f"own_{name}": value for name, value in parts(params).items()}


@pytest.mark.parametrize("solver", [snn.NewtonCG(), snn.FastNewton(), snn.Adam(0.01)], ids=lambda s: s.name)
def test_any_solver_lowers_the_same_f(solver):
    fit = snn.least_squares(TERMS, NET | {"rate": 1.0}, solver, steps=10)
    assert fit.f == pytest.approx(sum(parts(fit.params).values()))
    assert fit.f < 0.8 * sum(parts(NET | {"rate": 1.0}).values())


@hypothesis.given(st.lists(st.integers(1, 3000), min_size=1, max_size=4))
def test_bundles_count_each_instance_once_with_little_padding(counts):
    shares = bundled({str(i): np.arange(count) for i, count in enumerate(counts)}, {})
    for count, (rows, scale) in zip(counts, shares.values(), strict=True):
        np.testing.assert_allclose(
            np.bincount(rows.ravel(), scale.ravel() ** 2) / len(rows), np.full(count, 1 / count)
        )
    assert sum(share.scale.size for share in shares.values()) <= 1.04 * sum(counts)


def decay(p, row):
    return p["size"] * jnp.exp(-p["rate"] * row[0]) - row[1]


@pytest.mark.parametrize("space", ["weights", "residuals"])
def test_sizes_that_differ_by_far_and_residuals_that_remain(space):
    t = 1e5 * T
    noise = np.random.default_rng(0).normal(size=25)
    tangents = np.stack([np.exp(-2e-5 * t), t * np.exp(-2e-5 * t)], 1)
    noise -= tangents @ np.linalg.lstsq(tangents, noise)[0]  # The minimum then stays where it is.
    rows = np.stack([t, 3e6 * np.exp(-2e-5 * t) + 1e4 * noise], 1)
    fit = snn.least_squares((decay, rows), {"size": 1e5, "rate": 1e-4}, snn.LevenbergMarquardt(space))
    assert fit.status == snn.Status.CONVERGED
    assert [fit.params["size"], fit.params["rate"]] == pytest.approx([3e6, 2e-5], rel=1e-8)


def test_a_jacobian_without_full_rank_and_more_weights_than_residuals():
    twins = snn.least_squares((lambda p, t: (p[0] + p[1]) * t - t**2, T), jnp.zeros(3))
    assert (twins.status, twins.params[2]) == (snn.Status.CONVERGED, 0)
    assert twins.params[:2].sum() == pytest.approx((T**3).sum() / (T**2).sum(), rel=1e-9)
    wide = snn.least_squares((misfit, TERMS["data"][1]), NET)
    assert (wide.status, wide.f < 1e-28) == (snn.Status.CONVERGED, True)


def test_a_step_that_gives_nan_is_shortened_and_one_instance_may_hold_all_residuals():
    fit = snn.least_squares((lambda p, row: jnp.log(p) * row + 9 * row, T[None]), 50.0)
    assert (fit.status, fit.params) == (snn.Status.CONVERGED, pytest.approx(np.exp(-9), rel=1e-12))


def test_weights_repeat_instances():
    counts = np.arange(25) % 3
    weighted = snn.least_squares((lambda p, t: p - t**2, T), 0, weights=counts)
    assert (
        error((weighted.params, weighted.f), (np.repeat(T**2, counts).mean(), np.repeat(T**2, counts).var()))
        < 1e-9
    )


def test_float32_ends_at_its_floor_and_advises_float64(float32):
    with pytest.warns(snn.InputWarning, match="float64"):
        fit = snn.least_squares(TERMS, NET | {"rate": 1}, steps=2000)
    assert fit.status in (snn.Status.CONVERGED, snn.Status.NO_DECREASE)
    # It is mostly 3e-9, but rounding ends about one run in twelve as high as 5e-7.
    assert fit.f < 2e-6


def test_a_kink_is_no_convergence():
    fit = snn.least_squares((lambda p, t: jnp.abs(p - 0.3) + 1, T), 2.0)
    assert (fit.status, fit.params) == (snn.Status.NO_DECREASE, pytest.approx(0.3, abs=1e-6))


@pytest.mark.parametrize(
    ("term", "cause"),
    [
        ((misfit, {"t": T, "u": T[1:]}), r"same number of instances.*data.u has shape \(24,\)"),
        ((u, T[:0]), "1 or more"),
        ((u, None), "there is no array"),
        ((u, ["a", "b"]), "must hold numbers"),
        ((u, np.where(T[3] == T, np.nan, T)), r"instance 3 \(from 0\) of data is NaN"),
        ((misfit, T), r"fails on one instance of shape \(\)"),
        ((lambda p, t: None, T), "gives nothing"),
        ((lambda p, t: u(p, t) / (t - T[7]), T), r"residual of instance 7 \(from 0\) is NaN"),
        ((lambda p, t: jnp.sqrt(p["v"] - 0.1) + t, T), "derivative by v is NaN or infinite"),
        ((T, u), "must be a pair"),
    ],
)
def test_bad_input_names_its_term(term, cause):
    with pytest.raises(snn.InputError, match=f"the term 'bad'.*{cause}"):
        snn.least_squares({"good": (u, T), "bad": term}, NET)


def test_many_weights_whose_sizes_differ_by_far():
    sizes = np.geomspace(1e-4, 1e4, 60)
    matrix = np.random.default_rng(0).normal(size=(200, 60))
    rows = matrix / sizes, np.tanh(matrix.mean(1))
    fit = snn.least_squares((lambda w, row: jnp.tanh(row[0] @ w / 60) - row[1], rows), np.zeros(60))
    assert (fit.status, len(fit.history) < 40) == (snn.Status.CONVERGED, True)
    np.testing.assert_allclose(fit.params, sizes, rtol=1e-9)
