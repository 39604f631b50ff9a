"""Tables, arrays and archives as people have them."""

import io
import lzma
import shutil
import struct
import tarfile
import zipfile

import numpy as np
import pytest
import scipy.io

import simplenn_jax as snn
from simplenn_jax.data.dataset import sha256
from simplenn_jax.data.labels import class_indices, classes_of
from simplenn_jax.data.readers.parts import part_named
from tests.cases import stripes
from tests.data import formats
from tests.data.formats import mat, npz, rows, write

X, Y = stripes(12)
CLEAN, PIXELS = sha256(snn.Dataset(X, Y)), [f"pixel{i}" for i in range(36)]
BODY = [[y, *row] for y, row in zip(Y, rows(X), strict=True)]


def text(*lines, separator=","):
    return "".join(separator.join(map(str, line)) + "\n" for line in lines)


TABLES = {
    "index.csv": (text(["Unnamed: 0", "label", *PIXELS], *([i, *row] for i, row in enumerate(BODY))), None),
    "counted.csv": (text(range(37), *BODY), "first"),
    "counted, with an index.csv": (text(["", *range(37)], *([i, *row] for i, row in enumerate(BODY))), "0"),
    "target.csv": (text([*range(36), "target"], *([*row[1:], row[0]] for row in BODY)), None),
    "savetxt.csv": ("# Made by a script\n" + text(["# label", *PIXELS], *BODY), None),
    "notes.csv": (
        text(["label", *PIXELS, "age", "notes"], *([*r, 7, "blurred" * int(r[0] == 1)] for r in BODY)),
        None,
    ),
    "title.csv": ("Stripes, second try\n\n" + text(["label", *PIXELS], *BODY), None),
    "spaces.txt": (text(*BODY, separator="   "), "first"),
    "table.dat": (text(["class", *PIXELS], *BODY, separator="\t"), None),
    "lists.csv": (
        text(["label", "image"], *([row[0], f'"{list(map(int, row[1:]))}"'] for row in BODY)),
        None,
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_the_clean_data(tmp_path, name):
    content, column = TABLES[name]
    assert sha256(snn.load_dataset(write(tmp_path / name, content), label_column=column)) == CLEAN


def test_a_total_is_left_out_and_another_summary_is_refused(tmp_path):
    table = text(["label", *PIXELS], *BODY)
    with pytest.warns(snn.InputWarning, match="line 14 holds the sums"):
        assert (
            sha256(snn.load_dataset(write(tmp_path / "a.csv", table + text(["Summe", *rows(X).sum(0)]))))
            == CLEAN
        )
    with pytest.raises(snn.InputError, match="line 14 has the label 'Mittel'"):
        snn.load_dataset(write(tmp_path / "a.csv", table + text(["Mittel", *rows(X).mean(0)])))


def test_a_column_may_hold_whole_images_and_another_their_parts(tmp_path):
    parts = ["Training"] * 7 + ["validation"] * 2 + ["PublicTest"] * 3
    lines = [[row[0], " ".join(map(str, row[1:])), part] for row, part in zip(BODY, parts, strict=True)]
    data = snn.load_dataset(
        write(tmp_path / "a.csv", text(["mood", "pixels", "Usage"], *lines)), label_column="mood"
    )
    assert np.array_equal(np.concatenate([part.images for part in (data, data.val, data.test)]), X)
    assert data.test.labels.tolist() == Y[9:].tolist()


@pytest.mark.parametrize("dim", [None, (6, 6, 1)])
def test_an_unnamed_label_column_is_not_taken_for_a_pixel(tmp_path, dim):
    with pytest.raises(snn.InputError, match="--label_column"):
        snn.load_dataset(write(tmp_path / "a.csv", text(*BODY)), dim, labelled=False)


@pytest.mark.parametrize(
    "make",
    [
        lambda d, parts: npz(
            d,
            **{
                f"{p}_{k}": a
                for p, pair in parts.items()
                for k, a in zip(("images", "labels"), pair, strict=True)
            },
        ),
        lambda d, parts: mat(
            d,
            **{
                k + p.replace("train", ""): a
                for p, (x, y) in parts.items()
                for k, a in (("X", rows(x)), ("y", y))
            },
        ),
        lambda d, parts: mat(d, **{p: {"X": rows(x), "y": y} for p, (x, y) in parts.items()}),
    ],
)
def test_three_parts(tmp_path, make):
    path = make(tmp_path, {"train": (X, Y), "valid": (X[:6], Y[:6]), "test": (X[:3], Y[:3])})
    data = snn.load_dataset(path)
    assert (sha256(data), len(data.val.labels), len(data.test.labels)) == (CLEAN, 6, 3)
    assert len(snn.load_dataset(**data.val.source)) == 6


def test_the_names_of_parts():
    names = {
        "seg_train": "train",
        "Xvalid": "val",
        "PrivateTest": "test",
        "TESTING": "test",
        "val2017": "val",
    }
    names |= dict.fromkeys(["values", "contest", "strain", "train_test_index", "valve"])
    assert {name: part_named(name) for name in names} == names


def test_a_matlab_object_does_not_block_the_arrays(tmp_path):
    def element(kind, content):
        return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)

    inner = io.BytesIO()
    scipy.io.savemat(inner, {"a": np.uint32([[1]])})
    opaque = element(6, struct.pack("<II", 17, 0)) + b"".join(
        element(1, word) for word in (b"t", b"MCOS", b"table")
    )
    path = mat(tmp_path, data={"X": rows(X), "y": Y})
    path.write_bytes(path.read_bytes() + element(14, opaque + inner.getvalue()[128:]))
    assert sha256(snn.load_dataset(path)) == CLEAN


def test_matlab_stacks_unlabelled_images_last(tmp_path):
    assert np.array_equal(
        snn.load_dataset(mat(tmp_path, a=X[..., 0].transpose(1, 2, 0)), labelled=False).images, X
    )
    path = mat(tmp_path, a=X[:, :5, :, 0].transpose(1, 2, 0))
    with pytest.raises(snn.InputError, match="5 images of .* or 12 of"):
        snn.load_dataset(path, labelled=False)
    assert np.array_equal(snn.load_dataset(path, (5, 6, 1), labelled=False).images, X[:, :5])


@pytest.mark.parametrize("name", ["idx", "hdf5", "mat", "pictures"])
def test_the_pixel_order_holds_for_every_format(tmp_path, name):
    x = X[:, :4]
    data = snn.load_dataset(
        formats.WRITERS[name](tmp_path, x.swapaxes(1, 2), Y), (4, 6, 1), pixel_order="column"
    )
    assert np.array_equal(data.images, x)
    assert np.array_equal(snn.load_dataset(**data.source).images, x)


def test_sparse_rows_that_are_square_by_chance_are_refused(tmp_path):
    sample = snn.load_dataset()[:100]
    x = sample.images.copy()
    x[:, -1, -1] = 1
    assert snn.load_dataset(write(tmp_path / "a.svm", formats.libsvm_text(x, sample.labels))).dim == (
        28,
        28,
        1,
    )
    x.reshape(100, -1)[:, 27**2 - 1 :] = [1, *[0] * 55]
    with pytest.raises(snn.InputError, match="28 pixels wide.*--dim"):
        snn.load_dataset(write(tmp_path / "b.svm", formats.libsvm_text(x, sample.labels)))


def test_a_git_lfs_pointer_is_named(tmp_path):
    with pytest.raises(snn.InputError, match="Git LFS pointer"):
        snn.load_dataset(write(tmp_path / "a.npz", "version https://git-lfs.github.com/spec/v1\nsize 9\n"))


@pytest.mark.parametrize("kind", ["zip", "gztar", "xztar"])
def test_archives(tmp_path, kind):
    formats.pictures(tmp_path / "set", X, Y)
    table = write(tmp_path / "a.csv", formats.csv_text(X, Y))
    paths = [shutil.make_archive(tmp_path / f"{name}", kind, tmp_path, name) for name in ("set", "a.csv")]
    paths.append(write(tmp_path / "b.csv.xz", lzma.compress(table.read_bytes())))
    assert [sha256(snn.load_dataset(path)) for path in paths] == [CLEAN] * 3


@pytest.mark.parametrize(
    ("name", "size", "kind", "message"),
    [
        ("../out.png", 1, tarfile.REGTYPE, "outside"),
        ("{}/out.png", 1, tarfile.REGTYPE, "outside"),
        ("a\\..\\..\\out.png", 1, tarfile.REGTYPE, "outside"),
        ("a", 0, tarfile.SYMTYPE, "link"),
        ("a.png", 2**25 + 1, tarfile.REGTYPE, "past the limit"),
    ],
)
def test_an_archive_stays_within_the_cache_and_the_limits(tmp_path, monkeypatch, name, size, kind, message):
    monkeypatch.setenv("SIMPLENN_CACHE", str(tmp_path / "cache"))
    member = tarfile.TarInfo(name.format(tmp_path))
    member.size, member.type = size, kind
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as tar, zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        tar.addfile(member, io.BytesIO(bytes(size)))
        info = zipfile.ZipInfo(member.name)
        info.external_attr = (0o120000 if member.issym() else 0o100000) << 16
        zipped.writestr(info, bytes(size), zipfile.ZIP_DEFLATED)
    for path in ("a.tgz", "a.zip"):
        with pytest.raises(snn.InputError, match=message):
            snn.load_dataset(tmp_path / path)
    assert list(tmp_path.rglob("*.png")) == []


@pytest.mark.parametrize("twin", ["ÉLM", "élm.", "e\u0301lm", "é\uff4cm"])
def test_two_spellings_of_one_label_get_a_warning(twin):
    with pytest.warns(snn.InputWarning, match="two classes"):
        classes_of(np.array(["élm", "oak", twin]))


def test_an_accent_matches_in_either_unicode_form():
    assert class_indices(np.array(["e\u0301lm", "oak"]), np.array(["oak", "élm"]), "test").tolist() == [1, 0]
