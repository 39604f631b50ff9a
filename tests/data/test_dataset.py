import functools
import hashlib
import http.server
import threading

import numpy as np
import pytest

import simplenn_jax as snn
from simplenn_jax.data import named
from simplenn_jax.data.preprocessing import default_scale, learn
from tests.cases import stripes
from tests.data.formats import idx


def test_a_split_is_seeded_and_stratified():
    data = snn.Dataset(np.arange(200.0).reshape(200, 1, 1), np.repeat([0, 1, 2], [150, 40, 10]))
    rest, held = data.split(0.1, seed=1)
    assert np.bincount(held.labels).tolist() == [15, 4, 1]
    assert sorted([*rest.images.ravel(), *held.images.ravel()]) == list(range(200))
    assert (held.images == data.split(0.1, seed=1)[1].images).all()
    assert (held.images != data.split(0.1, seed=2)[1].images).any()


@pytest.mark.parametrize(
    ("low", "high", "scale"),
    [
        (0, 255, 255),
        (0, 200, 255),
        (0, 1, 1),
        (-1, 1, 1),
        (-0.4, 2.8, 1),
        (0, 16, 16),
        (0, 4095, 4095),
        (0, 0.05, 0.05),
        (0, 0, 1),
    ],
)
def test_default_scale(low, high, scale):
    assert default_scale(np.array([low, high])) == scale


def test_preprocessing_is_simplenns():
    x, _ = stripes()
    assert learn(x).mean == pytest.approx((x / 255).mean(0))


def test_the_packaged_sample():
    data = snn.load_dataset()
    assert (data.images.shape, len(data.test), set(np.bincount(data.labels))) == (
        (3000, 28, 28, 1),
        1000,
        {300},
    )


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """A loopback server that publishes a small set as "mnist"; gives its folder and the paths asked for."""
    folder, requests = tmp_path / "served" / "mnist", []
    folder.mkdir(parents=True)
    idx(folder, *stripes(6), ".gz", ("train", "t10k"))

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requests.append(self.path)

    sums = {file.name: hashlib.md5(file.read_bytes()).hexdigest() for file in folder.iterdir()}
    assert set(sums) == set(named.NAMED_SETS["mnist"].md5)
    with http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=folder.parent)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setitem(named.NAMED_SETS, "mnist", named.NAMED_SETS["mnist"]._replace(md5=sums))
        monkeypatch.setenv("SIMPLENN_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("SIMPLENN_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder, requests
        server.shutdown()


def test_a_named_set_downloads_once(publisher):
    for _ in range(2):
        data = snn.load_dataset("mnist")
        assert (data.images == stripes(6)[0]).all()
        assert (len(data.test), len(publisher[1])) == (6, 4)


def test_a_wrong_download_is_not_kept(publisher, tmp_path):
    (publisher[0] / "train-labels-idx1-ubyte.gz").write_bytes(b"other")
    with pytest.raises(snn.InputError, match="MD5 is wrong"):
        snn.load_dataset("mnist")
    assert not list((tmp_path / "cache").rglob("train-labels*"))


def test_without_the_server_the_error_says_what_to_put_where(publisher, tmp_path):
    aside, cache = publisher[0].rename(tmp_path / "aside"), tmp_path / "cache" / "data" / "mnist"
    with pytest.raises(snn.InputError, match=f"train-images-idx3-ubyte.gz.* put them in {cache}"):
        snn.load_dataset("mnist")
    aside.replace(cache)
    assert len(snn.load_dataset("mnist")) == 6
