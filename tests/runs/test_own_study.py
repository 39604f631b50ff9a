"""Sweeping, reproducing and plotting a function of one's own."""

import csv
import json
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import simplenn_jax as snn
from simplenn_jax.base import compiling
from simplenn_jax.runs.sweeps import tables
from tests.cases import linear, ridge, spawn

pytestmark = pytest.mark.usefixtures("as_users_have_it")
PARAMS, X, Y = ridge(40, 3)
SPEC = {
    "seeds": 2,
    "rank_by": "size",
    "best": "min",
    "cases": [{"solver": "newton"}, {"solver": "sgd", "lr": 1e-3}],
}
STUDY = """
import jax
import numpy as np
import simplenn_jax as snn

snn.configure()

def trial(seed, out, slope):
    x = np.linspace(0, 1, 20)
    print("a line of the user's")
    term = (lambda p, x: jax.numpy.tanh(p["a"] * x) - slope * x, x)
    return snn.least_squares(term, {"a": seed + 1}, steps=3, out=out, resume=True)
"""


def trial(seed, out, solver, lr=None, **options):
    solver = snn.NewtonCG(GNsize=9) if solver == "newton" else snn.SGD(lr, batch_size=8)
    options = {"steps": 3, "metrics": lambda params: {"size": jnp.abs(params["w"]).sum()}} | options
    return snn.fit(
        snn.Objective(linear), solver, PARAMS, X, Y, key=jax.random.key(seed), out=out, resume=True, **options
    )


def read(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("parallel", [1, 3])
def test_an_interrupted_sweep_resumes_to_the_same_table_and_a_copied_trial_repeats(parallel, tmp_path):
    spec, calls = SPEC | {"parallel": parallel}, []

    def interrupted(**settings):
        def stop(record):
            if len(calls) == 4 and record["iteration"] == 2 and settings["solver"] == "sgd":
                calls.append("stopped")
                raise KeyboardInterrupt

        calls.append(settings)
        return trial(**settings, callback=stop)

    wanted = snn.sweep(spec, tmp_path / "whole", function=trial)
    with pytest.raises(KeyboardInterrupt):
        snn.sweep(spec, tmp_path / "broken", function=interrupted)
    rows = snn.sweep(spec, tmp_path / "broken", function=interrupted)
    assert len(calls) == 6
    for name in ("solver", "lr", "seeds", "size_mean", "size_std", "f_mean"):
        assert [row[name] for row in rows] == [row[name] for row in wanted]
    trials = read(tmp_path / "whole/trials.csv")
    assert (rows[0]["solver"], rows[0]["size_mean"]) == (
        "sgd",
        np.mean([float(t["size"]) for t in trials[2:]]),
    )
    copy = shutil.copytree(tmp_path / "whole" / trials[3]["folder"], tmp_path / "copy")
    assert (
        json.loads((copy / "config.json").read_text())["settings"]["devices"]
        == jax.device_count() // parallel
    )
    assert snn.reproduce(copy, function=trial) == (True, None, [])

    def changed(seed, out, solver, lr):
        return trial(seed, out, solver, 2 * lr)

    identical, first, changes = snn.reproduce(copy, function=changed)
    assert (identical, first) == (False, 1)
    assert changes == [
        "the source of the function changed has changed",
        "the setting lr was 0.001, and is now 0.002",
    ]
    with pytest.raises(snn.InputError, match="--function"):
        snn.reproduce(copy)


def test_a_trial_that_a_clock_ended_repeats(tmp_path):
    def timed(seed, out):
        return trial(seed, out, "sgd", 1e-5, steps=10**6, time_max=0.03)

    snn.sweep({"seeds": 1}, tmp_path, function=timed)
    assert read(tmp_path / "trials.csv")[0]["status"] == "time_limit"
    assert snn.reproduce(tmp_path / "trial-0000", function=timed) == (True, None, [])


def test_functions_that_each_trial_builds_anew_compile_once_unless_they_differ(tmp_path):
    compiled = []

    def fresh(seed, out, slope):
        @jax.custom_jvp
        def same(z):
            return z

        same.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        module, before = nn.Dense(1), compiling._compile.cache_info().misses
        model, params = snn.wrap(module, module.init(jax.random.key(seed), X))
        objective = snn.Objective(model, lambda z, y: jnp.sum((same(z) - y) ** 2), augment=lambda key, x: x)
        fit = snn.fit(objective, snn.Optax(optax.sgd(1e-3)), params, X, Y, key=jax.random.key(0), steps=1)
        compiled.append(compiling._compile.cache_info().misses > before)
        return fit

    rows = snn.sweep({"seeds": 2, "grid": {"slope": [0.0, 1.0]}}, tmp_path, function=fresh)
    assert compiled == [True, False, True, False]
    assert rows[0]["slope"] == 1
    assert rows[0]["f_mean"] < 0.9 * rows[1]["f_mean"]


def test_bad_functions_get_clear_errors_and_finished_trials_are_kept(tmp_path):
    calls = []

    def numbers(size):
        calls.append(size)
        return {"inverse": 1 / size[0]} if size[0] < 9 else "nine"

    spec = {"grid": {"size": [[2], [0], [np.inf]]}, "rank_by": "inverse", "best": "max"}
    with pytest.raises(
        snn.InputError, match=r"trial-0000: rank_by is 'inverze', but the trial has only inverse"
    ):
        snn.sweep(spec | {"rank_by": "inverze"}, tmp_path, function=numbers)
    with pytest.raises(snn.InputError, match="trial-0002: the function must give a Fit, .* not 'nine'"):
        snn.sweep(spec, tmp_path, function=numbers)
    assert calls == [(2,), (0,), (np.inf,)]
    with (
        pytest.warns(snn.InputWarning, match="has changed"),
        pytest.warns(
            snn.InputWarning, match=r"1 of 3 trials, first ZeroDivisionError: .*test_own_study.py, line"
        ),
    ):
        rows = snn.sweep(spec, tmp_path, function=lambda size: {"inverse": 1 / size[0]})
    assert [(row["inverse_mean"], row["failed"]) for row in rows] == [(0.5, 0), (0, 0), (None, 1)]
    assert snn.reproduce(tmp_path / "trial-0000", function=numbers).identical
    assert not snn.reproduce(tmp_path / "trial-0000", function=lambda size: {"inverse": 0.4}).identical


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"grid": {"widht": [1]}}, "cannot take"),
        ({"grid": {"width": [snn.Adam()]}}, "pass a name"),
        ({"grid": {"width": [1]}, "rank_by": "psnr"}, "which psnr is best"),
        ({"grid": {"width": [1]}, "cases": [{"width": 2}]}, "two places"),
        ({"grid": {"width": [1]}, "function": "evil.py:run"}, "unknown key 'function'"),
    ],
)
def test_a_bad_description_is_refused_before_any_trial(spec, cause, tmp_path):
    with pytest.raises(snn.InputError, match=cause):
        snn.sweep(spec, tmp_path / "s", function=lambda width: {"psnr": 1})
    assert not (tmp_path / "s").exists()


def test_the_figure_has_a_mean_and_a_band_from_step_0_and_no_empty_panel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snn.sweep(SPEC, "s", function=trial)
    (axis,) = snn.plot("s", x="passes", y="size").axes
    sizes = [
        [json.loads(line)["size"] for line in (tmp_path / f"s/trial-000{n}/metrics.jsonl").open()]
        for n in (2, 3)
    ]
    np.testing.assert_allclose(axis.lines[0].get_xydata(), np.c_[0:4, [0, *np.mean(sizes, 0)]])
    assert axis.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(np.max(sizes))
    assert [axis.get_ylabel() for axis in snn.plot("s/trial-0000").axes] == ["objective f"] * 2
    assert [axis.get_ylabel() for axis in snn.plot("s", x="steps").axes] == ["objective f", "size"]
    assert [path.name for path in tmp_path.iterdir()] == ["s"]
    snn.plot("s", out="a.pdf")
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(snn.InputError, match="did you mean 'size'"):
        snn.plot("s", y="sise")


def test_text_stays_text_in_the_tables():
    rows = [
        ["[a|b]\n<i>", tables.rounded(0.91234, 0.0123, 100)],
        [r"\input{x}_5%", tables.rounded(1.26e-7, None, 1)],
    ]
    assert tables.markdown(["a_b", "f"], rows).splitlines() == [
        r"| a\_b | f |",
        "| --- | ---: |",
        r"| \[a\|b\] \<i\> | 91.2 ± 1.2 |",
        r"| \\input{x}\_5% | 1.260e-07 |",
    ]
    assert tables.latex(["a_b", "f"], rows).splitlines()[4:6] == [
        r"{[}a\textbar{}b] \textless{}i\textgreater{} & $91.2 \pm 1.2$ \\",
        r"\textbackslash{}input\{x\}\_5\% & $1.260 \cdot 10^{-7}$ \\",
    ]


def test_the_commands_load_the_function_that_they_are_given(tmp_path):
    (tmp_path / "study.py").write_text(STUDY)
    (tmp_path / "sweep.toml").write_text("[grid]\nslope = [0.5]\n")

    def run(*arguments):
        process = spawn(*arguments, "--function", "study.py:trial", cwd=tmp_path)
        out, err = process.communicate()
        assert process.returncode == 0, err
        return out

    assert "ranked by f" in run("sweep", "sweep.toml", "--out", "s")
    (tmp_path / "study.py").write_text(STUDY.replace("a line", "another line"))
    found = json.loads(run("reproduce", "s/trial-0000", "--json"))
    assert (found["identical"], found["changes"]) == (True, ["the source of the function trial has changed"])
