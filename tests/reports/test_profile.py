import gzip
import html.parser
import json
import os
import shutil
import subprocess

import jax
import numpy as np
import pytest

import simplenn_jax as snn
from simplenn_jax.kernels.compiled import why_missing
from simplenn_jax.reports.call_graph import Measured, call_stack, functions
from simplenn_jax.reports.hlo import Operation, read_operations
from simplenn_jax.reports.trace import share_time
from tests.cases import TINY, stripes, up_to, write_tiny_files


def profiled(kernels):
    options = {"chunk": 8, "devices": up_to(2), "C": 1, "kernels": kernels}
    with jax.enable_x64(False):
        return snn.profile(snn.Dataset(*stripes(96)), TINY, snn.NewtonCG(48), **options)


@pytest.fixture(scope="module")
def profile():
    return profiled("xla")


@pytest.mark.skipif(bool(why_missing()), reason="needs the compiled kernels")
def test_a_compiled_kernel_counts_under_its_layer():
    rows = {row["name"]: row for row in profiled("compiled").summary["functions"]}
    assert rows["feedforward/conv1"]["gflops"] > 0
    assert rows["JTv/conv1"]["gflops"] > 0
    assert "maxpooling" not in rows


def test_calls_are_counted_and_times_add_up(profile):
    summary = profile.summary
    rows = {row["name"]: row for row in summary["functions"]}
    assert (rows["JTBJv"]["calls"], rows["CG"]["calls"], rows["Jacobian"]["calls"]) == (
        summary["cg_steps"],
        3,
        3,
    )
    assert rows["Jv"]["calls"] == 48 / 8 / summary["devices"] * summary["cg_steps"]  # Chunks on a device.
    assert (
        0
        < sum(row["self_seconds"] for name, row in rows.items() if name != "unattributed")
        < summary["seconds"]
    )
    for row in rows.values():
        assert row["total_seconds"] == pytest.approx(
            row["self_seconds"] + sum(child["seconds"] for child in row["children"])
        )
    assert [caller["name"] for caller in rows["JTBJv"]["callers"]] == ["CG"]
    assert {"feedforward/conv1", "JTv/conv1", "maxpooling", "padding_and_phiZ", "unattributed"} <= set(rows)
    assert rows["feedforward/conv1"]["gflops"] > 0
    assert any(
        line["file"] == "kernels/convolution.py" and line["code"]
        for line in rows["feedforward/conv1"]["lines"]
    )


def test_times_go_to_the_functions_of_each_scope():
    def measured(scope, seconds):
        return Measured(Operation(f"jit(f)/{scope}/op", None, 0, False, False), seconds, 1)

    found = functions(
        [measured("CG/JTBJv", 4), measured("CG", 2), measured("fun", 1), measured("x", 8)], 16, 1
    )
    times = {row["name"]: (row["total_seconds"], row["self_seconds"]) for row in found}
    assert times == {"CG": (6, 2), "JTBJv": (4, 4), "fun": (1, 1), "unattributed": (9, 9)}


def test_overlapping_operations_share_the_time():
    starts, ends = {"a": [0.0, 6e9], "b": [2e9]}, {"a": [4e9, 7e9], "b": [4e9]}
    assert share_time(starts, ends, devices=1) == pytest.approx({"a": 4, "b": 1})
    assert share_time(starts, ends, devices=2) == pytest.approx({"a": 2.5, "b": 1})


def test_a_derivative_is_counted_under_its_own_name():
    scope = "jit(f)/CG/while/body/JTv/transpose(jvp(feedforward))/layer:conv2"
    scope += "/jvp(feedforward)/layer:conv2/maxpooling/mul"
    assert [frame.name for frame in call_stack(scope)] == ["CG", "JTv", "JTv/conv2", "maxpooling"]


def test_flops_are_read_from_the_compiled_program():
    def both(a, x, kernel):
        return a @ a.T, jax.lax.conv_general_dilated(
            x, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )

    arrays = [np.ones(shape, np.float32) for shape in ((20, 30), (2, 6, 6, 3), (3, 3, 3, 5))]
    flops = {
        operation.flops
        for operation in read_operations(jax.jit(both).lower(*arrays).compile().as_text()).values()
    }
    assert flops == {0, 2 * 20 * 30 * 20, 2 * (2 * 4 * 4 * 5) * 27}


def test_every_link_of_the_page_leads_somewhere_in_it(profile):
    links, ids = set(), {""}

    class Reader(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            links.update(value for name, value in attributes if name in ("href", "src"))
            ids.update(value for name, value in attributes if name == "id")

    Reader().feed(profile.html())
    assert links == {f"#{name}" for name in ids}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_in_a_browser(profile, tmp_path):
    visible = "[...document.querySelectorAll('h1')].filter(h => h.offsetParent).map(h => h.textContent)"
    click = "document.querySelector('main a[href=\"#CG\"]').click()"
    script = (
        f"<script>const before = {visible}; {click}; document.title = before + ' > ' + {visible}</script>"
    )
    (tmp_path / "page.html").write_text(profile.html() + script)
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    flags += [
        "--disable-sync",
        "--disable-quic",
        f"--user-data-dir={tmp_path}",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]
    page = subprocess.run(
        ["chromium", *flags, "--dump-dom", (tmp_path / "page.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert "<title>Profile of newton &gt; CG</title>" in page.stdout


def test_the_command_writes_every_form(cli, tmp_path):
    arguments = [*write_tiny_files(tmp_path), "--solver", "adam", "--epoch_max", 2]
    summary = json.loads(cli("profile", *arguments, "--json", "--out", "a")[1])
    assert summary == json.loads((tmp_path / "a" / "profile.json").read_text())
    events = json.loads(gzip.decompress((tmp_path / "a" / "profile.trace.json.gz").read_bytes()))[
        "traceEvents"
    ]
    assert {"JTv/conv1", "update"} <= {event["name"] for event in events if event["ph"] == "X"}
    assert "fungrad_minibatch" in cli("train", *arguments, "--profile", "--out", "b")[1]
    assert (
        snn.load_model("a").scores(stripes(1)[0]).tolist()
        == snn.load_model("b").scores(stripes(1)[0]).tolist()
    )


def test_calls_into_cudnn_and_cublas_have_flops():
    labels = "window={size=3x3}, dim_labels=b01f_o01i->b01f"
    text = f"""ENTRY %main (x: f32[2,6,6,3]) -> f32[] {{
  %x = f32[2,6,6,3]{{3,2,1,0}} parameter(0)
  %k = f32[5,3,3,3]{{3,2,1,0}} parameter(1)
  %y = f32[2,4,4,5]{{3,2,1,0}} parameter(2)
  %m = f32[20,30]{{1,0}} parameter(3)
  %a = (f32[2,4,4,5], u8[0]) custom-call(%x, %k), {labels}, custom_call_target="__cudnn$convForward"
  %b = (f32[2,6,6,3], u8[0]) custom-call(%y, %k), {labels}, custom_call_target="__cudnn$convBackwardInput"
  %c = (f32[5,3,3,3], u8[0]) custom-call(%x, %y), {labels}, custom_call_target="__cudnn$convBackwardFilter"
  %d = (f32[20,20], s8[9]) custom-call(%m, %m), custom_call_target="__cublas$gemm", CONFIG
}}""".replace("CONFIG", 'backend_config={"lhs_contracting_dimensions":["1"]}')
    operations = read_operations(text)
    assert [operations[name].flops for name in "abcd"] == [2 * 160 * 27] * 3 + [2 * 400 * 30]
