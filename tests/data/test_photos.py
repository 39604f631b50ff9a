"""Folders of image files, and the cache that they are decoded into."""

import struct
import zlib

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from PIL import Image, ImageOps

import simplenn_jax as snn
from simplenn_jax.base import mapped
from simplenn_jax.data import store
from simplenn_jax.data.dataset import sha256
from simplenn_jax.data.readers import pictures
from tests.cases import TINY, flat, stripes
from tests.data.formats import write

X, Y = stripes(12)
NAMES = np.array(["ash", "elm", "oak"])[Y]
CLEAN = sha256(snn.Dataset(X, NAMES))


def save(
    root, place=lambda i: f"{NAMES[i]}/{i}.png", picture=lambda i: Image.fromarray(X[i, ..., 0]), **options
):
    for i in range(12):
        (root / place(i)).parent.mkdir(parents=True, exist_ok=True)
        picture(i).save(root / place(i), **options)
    return root


@pytest.mark.parametrize(
    "folders",
    [
        ("Train", "Test"),
        ("training", "testing"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("all/train", "all/test", "all/valid"),
    ],
)
def test_parts(tmp_path, folders):
    for folder in folders:
        save(tmp_path / folder)
    data = snn.load_dataset(tmp_path)
    assert [sha256(part) for part in (data, data.test, data.val) if part] == [CLEAN] * len(folders)


def test_a_class_may_be_named_train(tmp_path):
    data = snn.load_dataset(save(tmp_path, lambda i: f"{['bus', 'car', 'train'][Y[i]]}/{i}.png"))
    assert (len(data), data.test) == (12, None)


@pytest.mark.parametrize("folder", ["test", "test/unknown"])
def test_an_unlabelled_test_part_trains(cli, tmp_path, folder):
    save(tmp_path / "set" / "train")
    save(tmp_path / "set" / folder, lambda i: f"{i}.png")
    model = snn.train(snn.load_dataset("set"), TINY, "adam", steps=0, out="run")
    assert model.result["test_accuracy"] is None
    assert cli("predict", "run", "set")[1].splitlines()[1].startswith(f"{folder}/0.png,")


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("file,label\n", "{i}.png,{name}"),
        ("id;tree\n", "{i};{name}"),
        ("", "{name},C:\\photos\\images\\{i}.png"),
    ],
)
def test_labels_from_a_table(tmp_path, header, line):
    save(tmp_path, lambda i: f"images/{i}.png")
    table = write(
        tmp_path / "labels.csv", header + "\n".join(line.format(i=i, name=NAMES[i]) for i in range(12)[::-1])
    )
    assert sha256(snn.load_dataset(tmp_path)) == CLEAN
    if ".png" in line:
        assert sha256(snn.load_dataset(table)) == CLEAN
    Image.new("L", (6, 6)).save(tmp_path / "images" / "extra.png")
    with pytest.warns(snn.InputWarning, match="1 images are in no table"):
        snn.load_dataset(tmp_path)
    (tmp_path / "images" / "5.png").unlink()
    with pytest.raises(snn.InputError, match="labels.csv: line . names .*5"):
        snn.load_dataset(tmp_path)


@hypothesis.settings(max_examples=60)
@hypothesis.given(st.integers(0, 150), st.integers(0, 3), st.text(',;"\n\r #./\\1', max_size=3))
@pytest.mark.filterwarnings("ignore::simplenn_jax.InputWarning")
def test_a_table_of_labels_is_read_or_refused_on_purpose(tmp_path, place, length, junk):
    content = "file,label\n" + "".join(f"{i}.png,{NAMES[i]}\n" for i in range(12))
    write(save(tmp_path, lambda i: f"{i}.png") / "a.csv", content[:place] + junk + content[place + length :])
    try:
        data = snn.load_dataset(tmp_path)
    except snn.InputError as refusal:
        assert "damaged" not in str(refusal)
    else:
        assert (
            sum(NAMES[int(name[:-4])] != label for name, label in zip(data.names, data.labels, strict=True))
            <= 1
        )


def upside_down(i):
    image = Image.fromarray(X[i, ::-1, ::-1, 0])
    image.getexif()[274] = 3
    image.info["exif"] = image.getexif().tobytes()
    return image


@pytest.mark.parametrize(
    "options",
    [
        {"picture": lambda i: Image.fromarray(np.dstack([0 * X[i], 255 - X[i]]))},
        {"picture": lambda i: Image.fromarray(np.dstack([0 * X[i] + 255, X[i]]))},
        {"picture": lambda i: Image.fromarray(X[i, ..., 0] * (np.uint16(257) if i % 5 == 0 else 1))},
        {"place": lambda i: f"{NAMES[i]}/{i}.smiling", "format": "GIF"},
        {"picture": upside_down, "exif": upside_down(0).info["exif"]},
    ],
    ids=["dark ink", "light ink", "depths", "no suffix", "exif"],
)
def test_image_files_give_what_they_show(tmp_path, options):
    assert sha256(snn.load_dataset(save(tmp_path, **options))) == CLEAN


def test_links_are_followed_and_skipped_files_are_counted(tmp_path):
    root = save(tmp_path / "set")
    (root / "oak").rename(tmp_path / "aside")
    (root / "oak").symlink_to("../aside")
    (root / "elm" / "loop").symlink_to(tmp_path)
    write(root / "ash" / "photo.heic", "of a format that we do not read")
    with pytest.warns(snn.InputWarning, match="1 files .* ash/photo.heic"):
        assert sha256(snn.load_dataset(root)) == CLEAN


def test_resizing_covers_and_crops_and_follows_the_orientation(tmp_path):
    rng, exif = np.random.default_rng(0), Image.Exif()
    photos = [Image.fromarray(rng.integers(0, 256, (9 + i, 25 - i, 3), np.uint8)) for i in range(12)]
    exif[274] = 6
    save(tmp_path, picture=lambda i: photos[i].rotate(90, expand=True), exif=exif)
    with pytest.raises(snn.InputError, match="1.png is 10x24.*--resize"):
        snn.load_dataset(tmp_path)
    assert np.array_equal(
        snn.load_dataset(tmp_path, resize=(5, 8)).images, [ImageOps.fit(p, (8, 5)) for p in photos]
    )


def test_a_model_brings_new_files_to_its_size_colour_and_depth(cli, tmp_path):
    model = snn.train(snn.load_dataset(save(tmp_path / "set")), TINY, "adam", steps=0, out="run")
    kinds = [
        lambda x: Image.fromarray(x).resize((60, 60), 0).convert("RGB"),
        lambda x: Image.fromarray(x * np.uint16(257)),
    ]
    save(tmp_path / "new", lambda i: f"{i}.png", lambda i: kinds[i % 2](X[i, ..., 0]))
    found = snn.load_dataset("new", **model.reading, labelled=False).images
    assert np.array_equal(found[1::2], X[1::2])
    assert np.abs(found - X.astype(int)).mean() < 8
    assert len(cli("predict", "run", "new")[1].splitlines()) == 13
    assert "brought to 6x6" in cli("data", "new")[2]


def test_a_header_that_claims_a_huge_size_is_refused(tmp_path):
    content = bytearray((save(tmp_path) / "ash" / "0.png").read_bytes())
    for side in (12_000, 10**6):
        content[16:24] = struct.pack(">II", side, side)
        content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
        (tmp_path / "ash" / "0.png").write_bytes(content)
        with pytest.raises(snn.InputError, match="ash/0.png.*limit"):
            snn.load_dataset(tmp_path, resize=(6, 6))


def test_only_new_and_changed_files_are_decoded_again(tmp_path, monkeypatch):
    seen, decode = [], pictures.pixels_of
    monkeypatch.setattr(
        pictures, "pixels_of", lambda file, **kw: seen.append(file.name) or decode(file, **kw)
    )
    monkeypatch.setenv("SIMPLENN_CACHE", str(tmp_path / "cache"))
    file = save(tmp_path / "set") / "elm" / "4.png"
    whole = file.read_bytes()
    file.write_bytes(whole[:60])
    with pytest.raises(snn.InputError, match="elm/4.png"):
        snn.load_dataset(tmp_path / "set")
    file.write_bytes(whole)
    seen.clear()
    assert (sha256(snn.load_dataset(tmp_path / "set")), seen) == (CLEAN, ["4.png"])
    (rows,) = (tmp_path / "cache").rglob("*.rows")
    rows.write_bytes(rows.read_bytes()[:-40])  # As a kill would leave it.
    assert (sha256(snn.load_dataset(tmp_path / "set")), seen[1:]) == (CLEAN, ["10.png", "11.png"])


def test_a_set_on_disk_trains_to_the_bits_of_one_in_memory(tmp_path, monkeypatch, float32):
    def trained(**options):
        data = snn.load_dataset(tmp_path)
        model = snn.train(data, TINY, snn.Adam(batch_size=4), val=0.25, steps=2, C=1, **options)
        return mapped.is_mapped(data.images), flat(model.params).tobytes()

    save(tmp_path)
    in_memory = trained()
    for module in (mapped, store):
        monkeypatch.setattr(module, "MOST_IN_MEMORY", 0)
    assert (in_memory[0], trained(stream=True)) == (False, (True, in_memory[1]))
