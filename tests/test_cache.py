"""The cache folder is private, mends itself, and is not needed."""

import os
import stat
import subprocess
import sys
import zipfile

import pytest

import simplenn_jax as snn
from simplenn_jax.base import machine, programs
from simplenn_jax.recipes import speed
from tests.cases import stripes
from tests.data import formats


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SIMPLENN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_what_is_unpacked_and_decoded_is_private(cache, tmp_path):
    (cache / "archives").mkdir(0o755, parents=True)
    formats.pictures(tmp_path / "set", *stripes(6))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for file in (tmp_path / "set").rglob("*.png"):
            archive.write(file, file.relative_to(tmp_path))
    snn.load_dataset(tmp_path / "a.zip")
    assert {folder.name: stat.S_IMODE(folder.stat().st_mode) for folder in cache.iterdir()} == {
        "archives": 0o700,
        "images": 0o700,
    }


def compiled():
    script = "import simplenn_jax as s; s.configure(1); import jax; print(jax.jit(lambda x: x + 1)(1))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    return done.stdout, "Warning" in done.stderr


def test_a_program_that_was_cut_off_is_compiled_again(cache):
    compiled()
    (entry,) = cache.glob("xla/*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    assert (compiled(), entry.stat().st_size > 100) == (("2\n", False), True)


def test_a_cache_that_cannot_be_written_is_done_without(cache, tmp_path):
    cache.write_text("a file")
    assert compiled() == ("2\n", False)
    assert len(snn.load_dataset(formats.pictures(tmp_path / "set", *stripes(6)))) == 6


def test_the_programs_used_longest_ago_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "_MOST_PROGRAM_BYTES", 25)
    (tmp_path / "checked").touch()
    for name, used in (("a", 3), ("b", 1), ("c", 2)):
        (tmp_path / f"{name}-cache").write_bytes(bytes(10))
        os.utime(tmp_path / f"{name}-cache", (used, 0))
    programs.tidy_programs(tmp_path)
    assert sorted(file.name for file in tmp_path.glob("*-cache")) == ["a-cache", "c-cache"]


def test_a_speed_that_was_measured_under_load_is_corrected(cache, monkeypatch):
    rates, kept = iter([20, 100, 110, 30]), []
    monkeypatch.setattr(speed, "_measured", lambda: speed.Speed(next(rates), None))
    for _ in range(3):
        kept.append(speed.machine_speed().float32)
        speed.correct_speed.__wrapped__()
    assert [*kept, speed.machine_speed().float32] == [20, 100, 100, 100]


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no such file")
def test_arm_chips_are_told_apart(tmp_path):
    for part in ("0xd0c", "0xd40"):
        (tmp_path / part).write_text(f"Features\t: fp bf16\nCPU implementer\t: 0x41\nCPU part\t: {part}\n")
    first, second = (machine.processor(tmp_path / part) for part in ("0xd0c", "0xd40"))
    assert (first.name != second.name, "bf16" in first.flags) == (True, True)
