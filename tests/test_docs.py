"""The examples of the README and the manual, each page in one namespace."""

import contextlib
import re
import shlex
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest
import typer
from PIL import Image

import simplenn_jax as snn
from simplenn_jax.cli.app import app
from simplenn_jax.cli.options import respell
from simplenn_jax.data import load
from simplenn_jax.models.network import presets, swift
from simplenn_jax.runs.sweeps.studies import TrainStudy
from tests.data import formats
from tests.resnets import write_resnet
from tests.vits import write_transformer

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


@pytest.fixture
def small(tmp_path, monkeypatch, float32):
    """To be quick: a tenth of the sample, and two channels in each layer of the classic networks."""
    with np.load(load._SAMPLE_FILE) as sample:
        np.savez(
            tmp_path / "small.npz", **{name: array[: len(array) // 10] for name, array in sample.items()}
        )
    monkeypatch.setattr(load, "_SAMPLE_FILE", tmp_path / "small.npz")
    for name in ("CNN_4layers", "CNN_7layers"):
        monkeypatch.setitem(presets._CLASSIC, name, (3, [[2], [2]], []))
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:
        monkeypatch.setattr(
            snn, "configure", lambda float64=False: stack.enter_context(jax.enable_x64(float64))
        )
        yield


@pages_with("python")
def test_python_examples_run(page, small, request):
    if page.name == "photos.md":
        request.getfixturevalue("stand_ins")
    namespace = {}
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        for block in blocks(page, "python"):
            exec(compile(block, page.name, "exec"), namespace)
    assert "snn" in namespace


@pytest.fixture
def stand_ins(small, tmp_path, monkeypatch):
    """For each set, network, file and folder that the manual's commands name."""
    monkeypatch.setattr(load, "fetch", lambda name: [load._SAMPLE_FILE])
    monkeypatch.setitem(swift.SIZES, "Swift3", swift.SIZES["Swift0"])
    data = snn.load_dataset()[:60]
    for name in ("photos", "new-photos", "my-images", "new-faces"):
        formats.pictures(tmp_path / name, data.images, data.labels)
    for name in ("faces", "train", "val", "test"):
        formats.mat(tmp_path, Z=formats.rows(data.images), y=data.labels).rename(f"{name}.mat")
    Image.fromarray(data.images[0, ..., 0]).save(tmp_path / "photo.jpg")
    (tmp_path / "timm").mkdir()
    write_resnet(tmp_path / "timm/resnet18.a1_in1k")
    write_transformer(tmp_path / "facebook/dinov2-small")


@pages_with("sh")
def test_commands_run(page, stand_ins, cli):
    """Each training stops after two steps. A command for several hosts is only parsed."""
    for block in blocks(page, "toml"):
        Path("sweep.toml").write_text(re.sub(r"(?m)^(seeds|samples|iter_max) = \d+", r"\1 = 1", block))
    if page.name == "simplenn.md":
        snn.train(snn.load_dataset(), steps=0, out="runs/a")
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if match := re.search(r"\bsimplenn (.*)", line):
            name, *arguments = respell(shlex.split(match[1], comments=True))
            assert typer.main.get_command(app).commands[name].make_context(name, list(arguments)).params
            if "--coordinator" not in arguments:
                limit = ["--step_max", 2, "--devices", 1] if name in ("train", "auto", "profile") else []
                status, _, err = cli(name, *arguments, *limit)
                assert status == 0, err


@pages_with("toml")
def test_toml_examples_are_read(page, tmp_path):
    for block in blocks(page, "toml"):
        (tmp_path / "a.toml").write_text(block)
        if "layers" in block:
            assert snn.read_network(tmp_path / "a.toml", (28, 28, 1), 10).outputs == 10
        else:
            assert TrainStudy(tomllib.loads(block), tmp_path).trials


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in snn.__all__ if not re.search(rf"`{name}\b", text)] == []


def test_links_lead_to_files():
    links = [
        page.parent / link
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
