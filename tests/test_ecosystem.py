import json

import pytest

from experiments.gpu import check as gpu_check
from experiments.gpu import probes as gpu_probes
from experiments.races import race
from tests.cases import write_tiny_files

pytestmark = pytest.mark.usefixtures("float32")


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
