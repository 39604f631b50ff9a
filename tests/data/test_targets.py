"""Numbers, tags and groups, from arrays and from tables."""

import csv

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import simplenn_jax as snn
from tests.cases import stripes
from tests.data import formats

X = stripes(4)[0]
TAGS = [[True, False], [True, True], [False, False], [False, True]]


@pytest.mark.parametrize(
    ("labels", "task", "wanted"),
    [
        ([0.5, 1, 2, 3], None, ("regression", [0.5, 1, 2, 3], None)),
        ([[0.5], [1], [2], [3]], None, ("regression", [0.5, 1, 2, 3], None)),
        ([[0.5, 1, 2, 3], [4, 5, 6, 7]], None, ("regression", [[0.5, 4], [1, 5], [2, 6], [3, 7]], None)),
        ([7, 1, 2, 3], "regression", ("regression", [7, 1, 2, 3], None)),
        ([7.0, 1, 2, 3], None, ("classification", [7, 1, 2, 3], None)),
        (np.int8(TAGS), None, ("multilabel", TAGS, None)),
        ([["a"], ["b", "a"], [], ["b"]], None, ("multilabel", TAGS, ("a", "b"))),
        ([{2}, {2, 10}, set(), {10}], None, ("multilabel", TAGS, ("2", "10"))),
        (["a", "a b", "", "b"], "multilabel", ("multilabel", TAGS, ("a", "b"))),
        (np.eye(2)[[0, 1, 1, 0]], None, ("classification", [0, 1, 1, 0], None)),
    ],
)
def test_arrays(labels, task, wanted):
    data = snn.Dataset(X, labels, task=task)
    assert (data.task, data.labels.tolist(), data.label_names) == wanted
    assert (data[1:3].task, data[1:3].labels.tolist(), data[1:3].label_names) == (
        wanted[0],
        wanted[1][1:3],
        wanted[2],
    )


@pytest.mark.parametrize(
    ("labels", "task", "message"),
    [
        ([0.5, 1, np.nan, 3], None, "instance 2"),
        ([1, None, 2, 3], "regression", "instance 1"),
        (["1", "2", "3", "tall"], "regression", "instance 3 .* 'tall'"),
        ([[0.5, 0.5]] * 4, None, "--task regression"),
        ([[3, 4]] * 4, None, "--task regression"),
        ([[0, 1], [1, 1], [2, 0], [0, 0]], "multilabel", "instance 2"),
        ([0.5, 1, 2, 3], "classification", "--task regression"),
        ([0.5, 1, 2], None, "4 images but 3 labels"),
        ([0, 1, 0, 1], "ranking", "unknown task"),
    ],
)
def test_arrays_that_are_refused(labels, task, message):
    with pytest.raises(snn.InputError, match=message):
        snn.Dataset(X, labels, task=task)


@pytest.fixture(params=["files", "pixels"])
def table(request, tmp_path):
    """It reads rows of cells, with a header, beside image files or with the pixels in the table."""

    def read(header, *rows, delimiter=",", **options):
        x = stripes(len(rows))[0]
        folder = tmp_path / f"set{len(list(tmp_path.iterdir()))}"
        formats.pictures(folder, x, np.array(["all"] * len(x)))
        if request.param == "files":
            lines = [["file", *header], *([f"{i}.png", *row] for i, row in enumerate(rows))]
        else:
            lines = [
                [*(f"pixel{i}" for i in range(36)), *header],
                *([*a.ravel(), *row] for a, row in zip(x, rows, strict=True)),
            ]
            options.setdefault(
                "label_column", [name for name in header if name not in ("patient", "group", "split", "ward")]
            )
        with (folder / "a.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=delimiter).writerows(lines)
        return snn.load_dataset(folder if request.param == "files" else folder / "a.csv", **options)

    return read


@pytest.mark.parametrize(
    "cells",
    [
        ["a", "a; b", "", "b"],
        ["a", "b,a", "", "b"],
        ["a", "a|b", "", "b"],
        ["a", "a b", "", "b"],
        ["['a']", "['a', 'b']", "[]", "['b']"],
    ],
)
def test_tags_in_one_cell(table, cells):
    data = table(["tags"], *zip(cells), **{"task": "multilabel"} if "[]" in cells else {})
    assert (data.task, data.labels.tolist(), data.label_names) == ("multilabel", TAGS, ("a", "b"))


def test_tags_in_columns_and_parts_with_the_same_columns(table):
    data = table(["z", "a"], *np.int8(TAGS).tolist())
    assert (data.task, data.labels.tolist(), data.label_names) == ("multilabel", TAGS, ("z", "a"))
    data = table(["split", "tags"], ["train", "a;b"], ["train", "a"], ["train", "b"], ["test", "b"])
    assert (data.test.labels.tolist(), data.test.label_names) == ([[False, True]], ("a", "b"))


@hypothesis.settings(max_examples=8)
@hypothesis.given(
    values=st.lists(st.floats(-1e12, 1e12), min_size=3, max_size=3), delimiter=st.sampled_from(",;\t")
)
def test_numbers_are_read_exactly(table, values, delimiter):
    texts = [repr(value).replace(".", "," if delimiter == ";" else ".") for value in (0.25, *values)]
    data = table(["mass"], *zip(texts), delimiter=delimiter)
    assert (data.task, data.labels.tolist(), data.label_names) == ("regression", [0.25, *values], ("mass",))


def test_several_numbers_whole_numbers_and_classes_that_look_like_numbers(table):
    data = table(["x", "y"], [1, 2], [3, 4], [5, 6], label_column=["y", "x"])
    assert (data.labels.tolist(), data.label_names) == ([[2, 1], [4, 3], [6, 5]], ("y", "x"))
    ages = [[age] for age in (31, 45, 27, 80, 64, 19, 52)]
    with pytest.raises(snn.InputError, match="--task regression or --task classification"):
        table(["age"], *ages)
    assert table(["age"], *ages, task="regression").labels.tolist() == [31, 45, 27, 80, 64, 19, 52]
    assert table(["code"], ["1.1"], ["1.10"], ["1.1"], task="classification").labels.tolist() == [
        "1.1",
        "1.10",
        "1.1",
    ]


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        (["mass"], [[0.5], [""], [1.5]], "line 3 has no value for 'mass'"),
        (["mass"], [[0.5], [1.5], ["N/A"]], "line 4 has"),
        (["mass"], [[0.5], ["1e999"], [1.5]], "line 3 has '1e999'"),
        (["mass"], [["1,250"], ["2,500"], [75]], "line 2: '1,250' may be"),
        (["a", "b"], [[1, 1], ["", 1], [1, 0]], "line 3 has neither 0 nor 1 for 'a'"),
        (["tags"], [["a"], ["a", "b"], ["b"]], "line 3 has .*cells"),
    ],
)
def test_a_missing_or_doubtful_target_is_named(table, header, rows, message):
    with pytest.raises(snn.InputError, match=message):
        table(header, *rows)


def test_groups(table):
    rows = [[f"p{i // 2}", "ab"[i // 2 % 2]] for i in range(12)]
    data = table(["patient", "finding"], *rows)
    assert (data.groups.tolist(), data.labels.tolist()) == tuple(map(list, zip(*rows, strict=True)))
    for seed in range(5):
        rest, held = data.split(0.34, seed)
        assert (set(rest.groups) & set(held.groups), sorted(held.labels)) == (set(), list("aabb"))
    assert table(["patient", "finding"], *rows, split_by="none").groups is None
    assert table(["ward", "finding"], *rows, split_by="ward").groups.tolist() == data.groups.tolist()
    assert table(["group", "finding"], *[[row[1].upper(), row[1]] for row in rows]).groups is None
    assert table(["subject"], *[row[1:] for row in rows]).labels.tolist() == data.labels.tolist()
    with pytest.raises(snn.InputError, match="'room' .--split_by"):
        table(["patient", "finding"], *rows, split_by="room")


@pytest.mark.parametrize(
    "labels",
    [[0.5, 1.5, 2.5, 3.5, 4.5, 5.5], [0.5, 0.5, 1.5, 1.5, 2.5, 2.5], ["a", "a", "b", "b", "a;b", "a;b"]],
)
def test_groups_hold_where_no_two_patients_share_a_number_or_their_tags(table, labels):
    data = table(["patient", "finding"], *zip("ppqqrr", labels, strict=True))
    assert data.groups.tolist() == list("ppqqrr")


@pytest.mark.parametrize(
    ("name", "cells", "task"),
    [
        ("mass", ["1.00025E+03", "1.13775E+03", "1.5E+03"], "regression"),
        ("mass", ["1e-05", "2e-05", "1e-05"], "regression"),
        ("mass", ["1.200e+01", "3.000e+00", "1.200e+01"], "classification"),
        ("finding", ["cat", "dog;bird", "bird"], "multilabel"),
        ("tags", ["cat", "dog, bird", "fish"], "multilabel"),
        ("finding", ["animal;cat", "animal;dog", "plant;fern"], "classification"),
    ],
)
def test_the_task_of_exponents_and_rare_tags(table, name, cells, task):
    assert table([name], *zip(cells)).task == task


def test_a_row_of_units_keeps_the_names_and_an_empty_column_leaves_no_labels(tmp_path):
    formats.pictures(tmp_path, stripes(4)[0], np.array(list("aaaa")))
    rows = [f"{i}.png,p{i // 2},{i}.5\n" for i in range(4)]
    (tmp_path / "a" / "a.csv").write_text("file,patient,mass\n,,kg\n" + "".join(rows))
    data = snn.load_dataset(tmp_path / "a")
    assert (data.label_names, data.groups.tolist()) == (("mass",), ["p0", "p0", "p1", "p1"])
    (tmp_path / "a" / "a.csv").write_text("file,patient,mass\n" + "".join(row[:-4] + "\n" for row in rows))
    with pytest.raises(snn.InputError, match="has no class"):
        snn.load_dataset(tmp_path / "a")


def test_a_table_of_groups_beside_class_folders(tmp_path):
    x, y = stripes(12)
    formats.pictures(tmp_path, x, y)
    with pytest.raises(snn.InputError, match="--split_by"):
        snn.load_dataset(tmp_path, split_by="patient")
    (tmp_path / "who.csv").write_text("file,subject_id\n" + "".join(f"{i}.png,{i // 4}\n" for i in range(12)))
    data = snn.load_dataset(tmp_path)
    assert (data.labels.tolist(), data.groups.tolist()) == (y.tolist(), list("000011112222"))
