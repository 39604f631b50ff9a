import io
import zipfile

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import simplenn_jax as snn
from simplenn_jax.data import limits
from simplenn_jax.data.dataset import sha256
from tests.cases import stripes
from tests.data import formats
from tests.data.formats import csv_text, idx, libsvm_text, mat, npz, pictures, rows, write

pytestmark = pytest.mark.filterwarnings("ignore:rows of .* which is a guess")
COLOUR = np.random.default_rng(0).integers(1, 256, (12, 32, 32, 3), np.uint8), np.arange(12) % 3
X, Y = stripes(6)


@pytest.mark.parametrize("name", formats.WRITERS)
def test_every_format_gives_the_same_data(tmp_path, name):
    # Training depends on nothing but what this digest covers.
    data = snn.load_dataset(formats.WRITERS[name](tmp_path, *COLOUR))
    assert sha256(data) == sha256(snn.Dataset(*COLOUR))
    assert (data.test and sha256(data.test)) == (sha256(data) if name in formats.WITH_TEST_PART else None)


def test_column_order_and_a_shape_that_is_not_square(tmp_path):
    x = COLOUR[0][:, :4, :5]
    data = snn.load_dataset(
        npz(tmp_path, x=rows(x.swapaxes(1, 2)), y=COLOUR[1]), (4, 5, 3), pixel_order="column"
    )
    assert (data.images == x).all()


def test_narrow_rows_are_filled_where_the_format_omits_zeros(tmp_path):
    x = X.copy()
    x[:, 5, 3:], x[2] = 0, 0
    assert (snn.load_dataset(write(tmp_path / "a", libsvm_text(x, Y)), (6, 6, 1)).images == x).all()
    with pytest.warns(snn.InputWarning, match="33 columns"):
        assert (snn.load_dataset(mat(tmp_path, Z=rows(x)[:, :33], y=Y), (6, 6, 1)).images == x).all()


def test_a_flag_settles_what_is_ambiguous(tmp_path):
    assert (snn.load_dataset(mat(tmp_path, A=rows(X), B=rows(X // 2), y=Y), x_key="B").images == X // 2).all()
    bare = write(tmp_path / "a.csv", csv_text(X, Y, last=True).split("\n", 1)[1])
    assert snn.load_dataset(bare, label_column="last").labels.tolist() == Y.tolist()
    named = write(tmp_path / "b.csv", csv_text(X, Y).replace("Label", "digit"))
    assert snn.load_dataset(named, label_column="digit").labels.tolist() == Y.tolist()


def test_text_labels_stay_text(tmp_path):
    names = np.array(["cat", "=1+1", "<b>é"])[Y]
    for path in (
        write(tmp_path / "a.csv", csv_text(X, names)),
        pictures(tmp_path / "p", X, names),
        mat(tmp_path, X=rows(X), y=names),
    ):
        assert snn.load_dataset(path).labels.tolist() == names.tolist()


def with_nan():
    x = X.astype(float)
    x[4, 1, 1] = np.nan
    return x


def huge_npz(folder):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (6, 10**6, 10**6)}
    )
    with zipfile.ZipFile(npz(folder, y=Y), "a") as archive:
        archive.writestr("x.npy", header.getvalue())
    return folder / "a.npz"


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])
    return path


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d: d / "absent.mat", "no such file"),
        (lambda d: npz(d, x=with_nan(), y=Y), r"instance 4 \(from 0\) has a NaN"),
        (lambda d: npz(d, x=X, y=Y * np.nan), "instance 0 .* target nan"),
        (lambda d: npz(d, x=X[:0], y=Y[:0]), "0 images"),
        (lambda d: npz(d, x=X, y=Y[:5]), "6 images but 5 labels"),
        (lambda d: npz(d, x=X, y=Y.astype(object)), "pickled"),
        (lambda d: npz(d, x=rows(X)[:, :35], y=Y), "--dim"),
        (lambda d: npz(d, x=np.zeros((6, 3, 5, 3)), y=Y), r"\(6, 3, 5, 3\) may be NHWC or NCHW"),
        (lambda d: mat(d, A=rows(X), B=rows(X), y=Y), "--x_key among: 'A' .* 'B'"),
        (lambda d: mat(d, Z=rows(X), a=Y, b=Y), "--y_key among: 'a' .* 'b'"),
        (lambda d: cut(mat(d, y=Y, Z=rows(X))), "damaged, cut short"),
        (lambda d: cut(idx(d, X, Y) / "train-images-idx3-ubyte"), "cut short"),
        (lambda d: cut(idx(d, X, Y, ".gz") / "train-images-idx3-ubyte.gz"), "cut short"),
        (lambda d: cut(formats.cifar(d, *COLOUR) / "test_batch.bin"), "CIFAR records"),
        (lambda d: write(d / "a.csv", csv_text(X, Y).replace("Label", "kind")), "--label_column: 'kind'"),
        (lambda d: write(d / "a.csv", csv_text(X, Y) + "1,2\n"), "line 8 has 2 cells"),
        (lambda d: write(d / "a.csv", "label,a,b\n1,2,x\n"), "line 2: the pixel 'x'"),
        (lambda d: write(d / "a.csv", csv_text(X, Y).encode("utf-16")), "UTF-8"),
        (lambda d: write(d / "a.t", "1 1:2\n2 1:2 1:3\n"), "line 2 .*repeated"),
        (lambda d: write(d / "a.t", "1 99999999999:2\n"), "limit"),
        (lambda d: pictures(d, [*X[:5], X[5, :4]], Y), "5.png is 4x6"),
        (huge_npz, "needs 43.7 TB, above the limit"),
        (
            lambda d: write(idx(d, X, Y) / "train-images-idx3-ubyte", b"\0\0\x08\x03" + b"\xff" * 12),
            "above the limit",
        ),
        (lambda d: write(d / "a.csv.gz", b"0" * 2**25), "longer than the limit"),
        (lambda d: write(d / "a.gz", (b" " * 999 + b"\n") * 40_000), "expands past the limit"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_cause(tmp_path, make, message):
    path = make(tmp_path)
    with pytest.raises(snn.InputError, match=message) as refusal:
        snn.load_dataset(path)
    assert str(refusal.value).startswith(str(path))


@pytest.mark.parametrize("width", [35, 37])
def test_dense_rows_of_another_width_are_refused(tmp_path, width):
    with pytest.raises(snn.InputError, match=f"{width} values, but 6x6x1 images have 36"):
        snn.load_dataset(npz(tmp_path, x=np.ones((6, width)), y=Y), (6, 6, 1))


@pytest.mark.parametrize("name", ["mat", "mat 7.3", "hdf5", "npz, Keras", "idx", "cifar archive", "libsvm"])
def test_data_beyond_the_free_memory_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "host_free", lambda: 60_000)
    with pytest.raises(snn.InputError, match="above the limit of 19.5 KB"):
        snn.load_dataset(formats.WRITERS[name](tmp_path, *COLOUR))


SAMPLES = {
    "a.csv": csv_text(X, Y).encode(),
    "a.t": libsvm_text(X, Y).encode(),
    "train-images-idx3-ubyte": formats.idx_bytes(X[..., 0]),
    "a.bin": bytes(3073),
    "a.txt": csv_text(X, Y, " ").encode(),
    "b.csv": ("label,pixels,usage\n" + "".join(f"{y},{y} 2 3 4,Training\n" for y in Y)).encode(),
}
junk = st.binary(max_size=3) | st.text(':,;"\n\r #-e.9', max_size=3).map(str.encode)


@pytest.mark.parametrize("name", SAMPLES)
@hypothesis.settings(max_examples=120)
@hypothesis.given(
    st.lists(st.tuples(st.integers(0, 20) | st.integers(0, 900), st.integers(0, 3), junk), max_size=3)
)
def test_our_parsers_read_or_refuse_on_purpose(tmp_path, name, edits):
    content = SAMPLES[name]
    for place, length, new in edits:
        content = content[:place] + new + content[place + length :]
    try:
        data = snn.load_dataset(write(idx(tmp_path, X, Y) / name, content))
    except snn.InputError as refusal:
        assert "damaged" not in str(refusal)  # That would be an error which the parser did not foresee.
    else:
        assert len(data.labels) == len(data.images)
        assert np.isfinite(data.images).all()


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=8, max_size=8)
)
def test_text_formats_keep_every_float32(tmp_path, values):
    x, y = np.array(values).reshape(2, 2, 2, 1), [-1, 1]
    hypothesis.assume(x.any())
    for path in (write(tmp_path / "a.csv", csv_text(x, y)), write(tmp_path / "a.t", libsvm_text(x, y))):
        assert (snn.load_dataset(path, (2, 2, 1)).images == x).all()


def test_numbered_csv_columns_go_by_their_numbers(tmp_path):
    path = write(tmp_path / "a.csv", "id,pixel10,pixel1,label,pixel2,pixel0\n9,4,2,7,3,1\n")
    assert snn.load_dataset(path).images.ravel().tolist() == [1, 2, 3, 4]
