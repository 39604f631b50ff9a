import contextlib

import hypothesis
import hypothesis.strategies as st
import pytest

import simplenn_jax as snn
from simplenn_jax.models.network.description import build, describe
from simplenn_jax.store.networks import from_config, parse_config
from tests.cases import REFERENCE, TINY, TINY_TOML
from tests.networks import EVERY_LAYER, networks

CONFIG = (REFERENCE / "plain.config").read_text()
POOLED = (snn.Relu(), snn.MaxPool(2))
PLAIN = snn.Network(
    (12, 12, 1), (snn.Conv(4, 5, padding=2), *POOLED, snn.Conv(6, 3, padding=1), *POOLED, snn.Dense(4))
)


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.encode(),
        CONFIG.replace("\n", "\r\n").encode("utf-8-sig"),
        CONFIG.replace(";", "").replace(",", " ").encode(),
        CONFIG.replace(";\n", ";  % trailing; L = 9\n   % indented\n\n\t").encode(),
        CONFIG.replace("L = 3;\n", "L=3; ").replace("[1,4,6]", "[1, 4, ...\n 6]").encode(),
        f"% Größe\n{CONFIG}".encode("cp1252"),
    ],
)
def test_a_config_as_people_save_it(tmp_path, content):
    (tmp_path / "a.config").write_bytes(content)
    assert snn.read_config(tmp_path / "a.config") == PLAIN


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("strides = [1,1];", "", "strides is missing"),
        ("wd_filter", "wd_filtre", "line 9: unknown key 'wd_filtre'; did you mean 'wd_filter'"),
        ("[5,3]", "[5]", "wd_filter has 1 entries, but needs LC = 2"),
        ("LF = 1;", "LF = system('ls');", "line 4: only"),
        ("LF = 1;", "LF = 2 - 1;", "line 4: only"),
        ("LF = 1;", "LF = 1; LF = 1;", "second time"),
        ("L = 3", "L = 4", "L = 4 must be"),
        ("[2,2]", "[2,7]", "layer 2: .*shrinks to nothing"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, old, new, message):
    (tmp_path / "a.config").write_text(CONFIG.replace(old, new))
    with pytest.raises(snn.InputError, match=f"a.config: .*{message}"):
        snn.read_config(tmp_path / "a.config")


@hypothesis.settings(max_examples=300)
@hypothesis.given(st.integers(0, len(CONFIG)), st.integers(0, 4), st.text("L=[];,%.019 -\n\x0cé", max_size=4))
def test_an_edited_config_is_a_network_or_a_refusal(place, cut, new):
    with contextlib.suppress(snn.InputError):
        assert from_config(parse_config(CONFIG[:place] + new + CONFIG[place + cut :])).outputs > 0


@hypothesis.settings(max_examples=50)
@hypothesis.given(networks())
@hypothesis.example(EVERY_LAYER)
def test_a_description_gives_its_network_back(net):
    assert build(describe(net)) == net


def test_toml_takes_the_shape_and_classes_of_the_data(tmp_path):
    (tmp_path / "a.toml").write_bytes(TINY_TOML.replace("\n", "\r\n").encode("utf-8-sig"))
    assert snn.read_network(tmp_path / "a.toml", (6, 6, 1), 3) == TINY


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"relu"', '"relo"', r"layer 2 \(relo\).*did you mean 'relu'"),
        ("channels = 3, ", "", r"layer 1 \(conv\): it needs 'channels'"),
        ("padding", "pading", r"layer 1 \(conv\).*did you mean 'padding'"),
        ("size = 2", "size = 2.5", r"layer 3 \(maxpool\): size must be a whole number"),
        ("size = 2", "size = 9", r"layer 3 \(maxpool\).*shrinks"),
        ('"relu"', '"residual", layers = [{ type = "conv" }]', r"layer 2 \(residual\): layer 1 \(conv\)"),
        ('"relu"', '"softmax"', r"layer 2 \(softmax\)"),
        ("layers = [", "layers [", "not valid TOML.*line 2"),
    ],
)
def test_a_mistake_in_toml_names_its_layer(tmp_path, old, new, message):
    (tmp_path / "a.toml").write_text(TINY_TOML.replace(old, new))
    with pytest.raises(snn.InputError, match=message):
        snn.read_network(tmp_path / "a.toml", (6, 6, 1), 3)
