"""Photos with tables and lists beside them, as public sets and labelling tools lay them out."""

import csv
import io
import struct
import zipfile
import zlib

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import scipy.io
from PIL import Image

import simplenn_jax as snn
from tests.cases import stripes

X, Y = stripes(12)
NAMES = np.array(["ash", "elm", "oak"])[Y].tolist()
ALL, ORDER = range(12), [7, 2, 9, 0, 11, 4, 1, 10, 3, 8, 5, 6]
WHOLE = {"train": ALL}
WITH_VAL, WITH_TEST = ({"train": range(9), part: range(9, 12)} for part in ("val", "test"))


def laid_out(root, place, tables=None):
    """Image i goes to `place(i)`, and each table's lines to its name."""
    for i in ALL:
        (root / place(i)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(X[i, ..., 0]).save(root / place(i))
    for name, lines in (tables or {}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("\n".join(lines) + "\n")
    return root


def contents(data):
    """For each part, the label of each image by its number."""
    numbers = {image.tobytes(): i for i, image in enumerate(X)}
    parts = {"train": data, "val": data.val, "test": data.test}
    return {
        name: sorted(zip([numbers[x.tobytes()] for x in part.images], part.labels.tolist(), strict=True))
        for name, part in parts.items()
        if part
    }


def expected(parts, labels=NAMES):
    return {name: [(i, labels[i]) for i in members] for name, members in parts.items()}


def flat(i):
    return f"{i}.png"


def by_class(i):
    return f"{NAMES[i]}/p{i}.png"


def flat_validation(i):
    return f"train/{by_class(i)}" if i < 9 else f"val/images/p{i}.png"


def use(i):
    return "train" if i < 9 else "test"


def one_hot(i, separator=", "):
    return separator.join(str(int(Y[i] == c)) for c in range(3))


ANSWERS = {"answers.csv": ["file,label", *(f"p{i}.png,{NAMES[i]}" for i in range(9, 12))]}
READ = {
    "row numbers": (
        flat,
        {"a.csv": [",file,label", *(f"{n},{i}.png,{NAMES[i]}" for n, i in enumerate(ORDER))]},
        WHOLE,
    ),
    "a title with a comma": (
        flat,
        {"a.csv": ["Trees, March", "file,label", *(f"{i}.png,{NAMES[i]}" for i in ALL)]},
        WHOLE,
    ),
    "suffixes in capitals": (flat, {"a.csv": [f"{i}.PNG,{NAMES[i]}" for i in ALL]}, WHOLE),
    "a table for one part": (flat_validation, ANSWERS, WITH_VAL),
    "a list with boxes": (
        flat_validation,
        {"val/boxes.txt": [f"p{i}.png\t{NAMES[i]}\t0\t0\t5\t5" for i in range(9, 12)]},
        WITH_VAL,
    ),
    "parts beside folders": (
        by_class,
        {"a.csv": ["name,label,split", *(f"p{i}.png,{NAMES[i]},{use(i)}" for i in ALL)]},
        WITH_TEST,
    ),
    "parts by any name": (
        flat,
        {"a.csv": ["file,label,data set", *(f"{i}.png,{NAMES[i]},{use(i)}" for i in ALL)]},
        WITH_TEST,
    ),
    "parts inside classes": (lambda i: f"{NAMES[i]}/{use(i)}/{i}.png", {}, WITH_TEST),
    "one-hot columns": (
        lambda i: f"{'train' if i < 9 else 'valid'}/p{i}.png",
        {
            f"{part}/_classes.csv": ["filename, ash, elm, oak", *(f"p{i}.png, {one_hot(i)}" for i in members)]
            for part, members in (("train", range(9)), ("valid", range(9, 12)))
        },
        WITH_VAL,
    ),
}


@pytest.mark.parametrize("name", READ)
def test_a_layout_is_read_with_no_flag(tmp_path, name):
    place, tables, parts = READ[name]
    assert contents(snn.load_dataset(laid_out(tmp_path, place, tables))) == expected(parts)


def test_a_label_column_does_not_make_the_validation_part_the_data(tmp_path):
    data = snn.load_dataset(laid_out(tmp_path, flat_validation, ANSWERS), label_column="label")
    assert contents(data) == expected(WITH_VAL)


def test_the_export_of_a_labelling_tool(tmp_path):
    lines = [f"{n},{NAMES[i]},/data/local-files/?d=trees/{i + 1}.png" for n, i in enumerate(ORDER, 1)]
    laid_out(tmp_path, lambda i: f"{i + 1}.png", {"export.csv": ["annotation_id,choice,image", *lines]})
    assert contents(snn.load_dataset(tmp_path, label_column="choice")) == expected(WHOLE)
    table = tmp_path / "export.csv"
    table.write_text(table.read_text().replace("trees/", "0a1b2c3d-"))
    with pytest.raises(snn.InputError, match="matches no image file"):
        snn.load_dataset(tmp_path, label_column="choice")


REFUSED = {
    "parts in a list of their own": (
        by_class,
        {
            "images.txt": [f"{i + 1} {by_class(i)}" for i in ALL],
            "split.txt": [f"{i + 1} {int(i < 9)}" for i in ALL],
        },
        "split.txt.*--table none",
        {"table": "none"},
    ),
    "classes two folders deep": (
        lambda i: f"{'north' if Y[i] else 'south'}/{by_class(i)}",
        {},
        "2 outer folders.*3 inner.*--label_column last",
        {"label_column": "last"},
    ),
    "a table against the folders": (
        lambda i: f"batch{i // 6}/{i}.png",
        {"a.csv": ["file,tree", *(f"{i}.png,{NAMES[i]}" for i in ALL)]},
        "--label_column 'tree'",
        {"label_column": "tree"},
    ),
    "two tables that differ": (
        flat,
        {
            name: [f"{i}.png,{NAMES[(i + shift) % 12]}" for i in ALL]
            for shift, name in enumerate(["a.csv", "b.csv"])
        },
        "--table",
        {"table": "a.csv"},
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_doubtful_layout_names_the_flag_that_reads_it(cli, tmp_path, name):
    place, tables, message, flags = REFUSED[name]
    root = laid_out(tmp_path / "set", place, tables)
    with pytest.raises(snn.InputError, match=message):
        snn.load_dataset(root)
    assert contents(snn.load_dataset(root, **flags)) == expected(WHOLE)
    assert (
        cli("data", root, *(word for flag, value in flags.items() for word in (f"--{flag}", value)))[0] == 0
    )


def test_label_columns_may_be_repeated_on_the_command_line(cli, tmp_path):
    lines = [f"{i}.png,{i % 2},{one_hot(i, ',')}" for i in ALL]
    laid_out(tmp_path / "set", flat, {"a.csv": ["file,blurred,ash,elm,oak", *lines]})
    out = cli("data", "set", *(word for name in NAMES[:3] for word in ("--label_column", name)))[1]
    assert all(name in out for name in NAMES[:3])


@pytest.mark.parametrize(
    ("cell", "task"),
    [
        (lambda i: f"{20 + 1.3 * i:.2f}", "regression"),
        (lambda i: ["a", "a;b", "b;c", "c"][i % 4], "multilabel"),
    ],
)
def test_numbers_and_tags_do_not_become_classes(tmp_path, cell, task):
    folder = laid_out(tmp_path, flat, {"a.csv": ["file,target", *(f"{i}.png,{cell(i)}" for i in ALL)]})
    assert snn.load_dataset(folder).task == task


def test_masks_are_no_class(tmp_path):
    laid_out(tmp_path, lambda i: f"images/{i}.png")
    with pytest.raises(snn.InputError, match="masks"):
        snn.load_dataset(laid_out(tmp_path, lambda i: f"annotations/trimaps/{i}.png"))


def test_previews_and_our_own_files_are_no_data(cli, tmp_path):
    laid_out(tmp_path, by_class)
    laid_out(tmp_path, lambda i: f"{NAMES[i]}/@eaDir/p{i}.png/THUMB.png")
    assert (
        cli("data", ".")[0]
        == cli("train", ".", "--solver", "sgd", "--net", "Swift0", "--epoch_max", 0)[0]
        == 0
    )
    assert contents(snn.load_dataset(tmp_path)) == expected(WHOLE)


def test_colour_images_of_16_bits_keep_their_depth(tmp_path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    pixels = np.random.default_rng(0).integers(0, 1024, (5, 7, 3))
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = [
        (b"IHDR", struct.pack(">IIBBBBB", 7, 5, 16, 2, 0, 0, 0)),
        (b"IDAT", zlib.compress(rows)),
        (b"IEND", b""),
    ]
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*pair) for pair in chunks))
    assert np.array_equal(snn.load_dataset(tmp_path / "a.png", labelled=False).images[0], pixels)


def test_a_mistyped_exif_tag_still_turns_the_photo_and_pages_are_told(tmp_path):
    # The orientation, and then a resolution that is stored as text.
    entries = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72\0\0")
    photo = Image.new("L", (8, 4))
    photo.save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4))
    assert snn.load_dataset(tmp_path / "a.jpg", labelled=False).dim == (8, 4, 1)
    photo.save(tmp_path / "b.tif", save_all=True, append_images=[photo])
    with pytest.warns(snn.InputWarning, match="only the first"):
        snn.load_dataset(tmp_path / "b.tif", labelled=False)


def test_archives_from_other_systems(tmp_path):
    class Unmarked(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode(), self.flag_bits

    labels, root = [["frêne", "楡", "дуб"][c] for c in Y], laid_out(tmp_path / "set", flat)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(Unmarked("楡\\"), b"")
        for i in ALL:
            archive.writestr(Unmarked(f"{labels[i]}\\{i}.png"), (root / flat(i)).read_bytes())
    assert contents(snn.load_dataset(tmp_path / "a.zip")) == expected(WHOLE, labels)
    content = (tmp_path / "a.zip").read_bytes()
    method = content.rindex(b"PK\x01\x02") + 10
    (tmp_path / "b.zip").write_bytes(content[:method] + b"\x09" + content[method + 1 :])
    with pytest.raises(snn.InputError, match="Deflate64"):
        snn.load_dataset(tmp_path / "b.zip")


def test_arrays_in_other_forms(tmp_path):
    (tmp_path / "a.data").write_text(
        "".join(f"{' '.join(map(str, X[i].ravel()))} {one_hot(i, ' ')}\n" for i in ALL)
    )
    assert contents(snn.load_dataset(tmp_path / "a.data", (6, 6, 1), label_column="last")) == expected(
        WHOLE, Y
    )
    cells = np.empty((12, 1), object)
    cells[:, 0] = list(X[..., 0])
    scipy.io.savemat(tmp_path / "a.mat", {"images": cells, "labels": Y[:, None]})
    assert contents(snn.load_dataset(tmp_path / "a.mat")) == expected(WHOLE, Y)
    (tmp_path / "a.parquet").write_bytes(b"PAR1" + bytes(range(128, 256)))
    with pytest.raises(snn.InputError, match="Parquet"):
        snn.load_dataset(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    "labels", [["01", "1", "001", "2"], ["1_1", "11", "1_2", "2_1"], ["1E2", "100", "2E1", "20"]]
)
def test_labels_that_are_spelt_differently_stay_apart(tmp_path, labels):
    lines = [f"{label},1,2,3,{i}" for i, label in enumerate(labels * 2)]
    (tmp_path / "a.csv").write_text("\n".join(["label,p0,p1,p2,p3", *lines]))
    data = snn.load_dataset(tmp_path / "a.csv")
    assert data.labels.tolist() == labels * 2


def test_a_comma_that_may_group_thousands_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text('label,p0,p1,p2,p3\n0,"1,900",2,3,"40,009"\n1,1,2,3,4\n')
    with pytest.raises(snn.InputError, match="separators of thousands"):
        snn.load_dataset(tmp_path / "a.csv")


COLUMNS = {
    "": lambda row, i: row,
    "file": lambda row, i: f"{i}.png",
    "label": lambda row, i: NAMES[i],
    "split": lambda row, i: use(i),
    "id": lambda row, i: row + 1,
    "notes": lambda row, i: "blurred; dark; see later, or not" * (i % 4 > 0),
}


@hypothesis.settings(max_examples=80)
@hypothesis.given(
    order=st.permutations(ALL),
    columns=st.permutations(list(COLUMNS)),
    dropped=st.sets(st.sampled_from(["", "split", "id", "notes"])),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    spelling=st.sampled_from([str, str.upper, str.title]),
    spare=st.integers(0, 2),
)
def test_a_table_gives_the_same_data_however_a_spreadsheet_saved_it(
    tmp_path, order, columns, dropped, delimiter, quoting, ending, encoding, spelling, spare
):
    columns = [name for name in columns if name not in dropped]
    rows = [
        list(map(spelling, columns)),
        *([COLUMNS[name](n, i) for name in columns] for n, i in enumerate(order)),
    ]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=ending)
    writer.writerows([*row, *[""] * spare] for row in [*rows, *[[""] * len(columns)] * spare])
    (laid_out(tmp_path, flat) / "a.csv").write_bytes(text.getvalue().encode(encoding))
    assert contents(snn.load_dataset(tmp_path)) == expected(WHOLE if "split" in dropped else WITH_TEST)
