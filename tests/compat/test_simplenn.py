import re

import numpy as np
import pytest
import scipy.io

import simplenn_jax as snn
from simplenn_jax.compat import cnn_predict, cnn_train
from simplenn_jax.data.preprocessing import learn
from tests.cases import KEY, REFERENCE, TINY, error, reference, stripes

CONFIG = REFERENCE / "ragged.config"
each_case = pytest.mark.parametrize("name", ["plain", "ragged"])


def matlab_rows(images):
    return np.stack(
        [np.concatenate([plane.ravel("F") for plane in np.moveaxis(image, -1, 0)]) for image in images]
    )


@each_case
def test_simplenns_models_give_its_predictions(float32, name):
    case, model = reference(name)[0], snn.load_model(REFERENCE / f"{name}.model.mat")
    wanted = case["full_predictions"].ravel()
    assert error(model.params, case["full_params"]) < 1e-15
    assert model.predict(case["images"]).tolist() == wanted.tolist()
    labels, accuracy = cnn_predict(
        case["labels"], matlab_rows(case["images"]), REFERENCE / f"{name}.model.mat", "-bsize 4"
    )
    assert (labels.tolist(), accuracy) == (wanted.tolist(), np.mean(wanted == case["labels"].ravel()))


@each_case
def test_an_export_is_the_struct_that_simplenn_wrote(tmp_path, name):
    snn.load_model(REFERENCE / f"{name}.model.mat").save(tmp_path / "a.mat")
    ours, theirs = (
        scipy.io.loadmat(path)["model"][0, 0]
        for path in (tmp_path / "a.mat", REFERENCE / f"{name}.model.mat")
    )

    def plain(value):
        if value.dtype.names:
            return {
                key: plain(value[key] if value.ndim == 0 else value[0, 0][key]) for key in value.dtype.names
            }
        return [plain(cell) for cell in value[:, 0]] if value.dtype == object else value.tolist()

    assert plain(ours) == plain(theirs)


def test_an_export_keeps_the_preprocessing_beside_the_model(cli):
    x = stripes()[0]
    model = snn.Model(TINY, snn.init_params(KEY, TINY), np.array([2, 4, 6]), learn(x))
    model.save("a.safetensors")
    assert "`scale` and `mean_image` are stored beside" in cli("export", "a.safetensors", "a.mat")[2]
    stored = scipy.io.loadmat("a.mat")
    Z = matlab_rows(x) / stored["scale"] - stored["mean_image"].ravel("F")
    assert cnn_predict(model.predict(x), Z, "a.mat")[1] == 1
    assert error(snn.load_model("a.mat").scores(x), model.scores(x)) < 1e-6


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ((snn.Conv(2, 3), snn.Tanh()), r"layer 2 \(tanh\)"),
        ((snn.Conv(2, 3), snn.Relu(), snn.MaxPool(2, 1)), r"layer 3 \(maxpool\)"),
        ((snn.Dense(4),), r"layer 2 \(dense\)"),
    ],
)
def test_a_network_that_simplenn_cannot_express_is_refused(tmp_path, layers, message):
    net = snn.Network((6, 6, 1), (*layers, snn.Dense(2)))
    with pytest.raises(snn.InputError, match=message):
        snn.Model(net, snn.init_params(KEY, net), np.arange(2)).save(tmp_path / "a.mat")
    assert not list(tmp_path.iterdir())


def test_cnn_train_prints_simplenns_log_for_the_right_images(capsys):
    case, net, _, indices = reference("ragged")
    y, Z = case["labels"], matlab_rows(case["images"])
    model = cnn_train(y, Z, y[:5], Z[:5], CONFIG, "-iter_max 2 -GNsize 9 -drop 2/3 -C inf -Jacobian 0", 1)
    line = r"-iter f: N \|g\|: N alpha: N ratio: N lambda: N #CG: \d+ actred: N prered: N val_acc: N\n"
    log = f"initial f: N\n1{line}2{line}total_#CG: \\d+\n".replace("N", r"[-+.e\d]+")
    assert re.fullmatch(log, capsys.readouterr().out)
    f, _ = snn.value_and_grad(snn.Objective(net, C=np.inf), model.params, case["images"], indices)
    assert model.result["f"] == pytest.approx(float(f), rel=1e-12)
    cnn_train(y, Z, [], [], CONFIG, "-s 3 -epoch_max 1 -ftype 0")
    assert re.fullmatch(r"1-epoch loss/batch_size: [.\d]+\n", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("options", "message"),
    [("-C", "a name and a value"), ("-GNsise 1", "'-GNsize'"), ("-s 4", "-s"), ("-C exit(1)", "number")],
)
def test_bad_option_strings_are_refused(options, message):
    with pytest.raises(snn.InputError, match=message):
        cnn_train([], [], [], [], CONFIG, options)
