import json

import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

from experiments import gpu_check, gpu_probes, race
from simplenn_jax.sklearn import NewtonClassifier
from tests.cases import TINY, stripes, write_tiny_files

pytestmark = pytest.mark.usefixtures("float32")


def test_the_classifier_in_a_pipeline_and_a_grid_search():
    x, y = stripes(120)
    x, y = x.reshape(120, -1), y.astype(str)
    pipeline = make_pipeline(MinMaxScaler(), NewtonClassifier(TINY, steps=8))
    search = GridSearchCV(pipeline, {"newtonclassifier__C": [1e-7, 1]}, cv=2, error_score="raise").fit(x, y)
    assert (search.best_params_, search.score(x, y) > 0.9) == ({"newtonclassifier__C": 1}, True)
    assert search.classes_[search.predict_proba(x).argmax(1)].tolist() == search.predict(x).tolist()


def test_the_quick_race_runs_and_resumes(tmp_path, capsys):
    arguments = [*write_tiny_files(tmp_path)[:3], "--quick", "--out", str(tmp_path / "race")]
    race.main(arguments)
    table, runs = (
        capsys.readouterr().out,
        {file: file.stat().st_mtime_ns for file in tmp_path.glob("race/*/*.json")},
    )
    assert all(f"\n{name} " in table for name in ("newton", "fast-newton", "sgd", "adam"))
    assert json.loads(next(tmp_path.glob("race/*/fast-newton-0.json")).read_text())["curve"][-1]["f"] > 0
    race.main(arguments)
    assert (capsys.readouterr().out, {file: file.stat().st_mtime_ns for file in runs}) == (table, runs)
    assert (tmp_path / "race" / "race.png").exists()


def test_the_accelerator_check_runs_on_any_device(tmp_path, monkeypatch, capsys):
    # To be quick, the probes run in this process, and the reference cases are left to their own tests.
    monkeypatch.setattr(gpu_check, "probed", lambda arguments, env: gpu_probes.run(**arguments))
    monkeypatch.setattr(gpu_check, "reference_cases", lambda env: [("reference", "a stand-in", False)])
    monkeypatch.setattr(gpu_check.concurrent.futures.ThreadPoolExecutor, "submit", _at_once)
    data, _, net, *_ = write_tiny_files(tmp_path)
    assert gpu_check.main([data, "--small", net, "--seconds", "0", "--out", str(tmp_path)]) == 1
    rows = json.loads((tmp_path / "report.json").read_bytes())
    assert [good for what, _, good in rows if "the same bits" in what or "fast_math" in what] == [True] * 5
    assert capsys.readouterr().out.startswith("FAILED reference")


def _at_once(pool, function, *arguments):
    future = gpu_check.concurrent.futures.Future()
    future.set_result(function(*arguments))
    return future
