import numpy as np
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import simplenn_jax as snn
from simplenn_jax.sklearn import AutoClassifier, AutoRegressor, NewtonClassifier, NewtonRegressor
from tests.cases import TINY, stripes

pytestmark = [
    pytest.mark.usefixtures("float32"),
    pytest.mark.filterwarnings("ignore::simplenn_jax.InputWarning"),
]


# Adam, because each check's shapes compile anew, and the contract does not depend on the solver.
@parametrize_with_checks([NewtonClassifier(solver=snn.Adam(lr=0.01), C=1, steps=10)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_the_classifier_in_a_pipeline_and_a_grid_search():
    x, y = stripes(120)
    x, y = x.reshape(120, -1), y.astype(str)
    pipeline = make_pipeline(MinMaxScaler(), NewtonClassifier(TINY, steps=8))
    grid = {"newtonclassifier__C": [1e-7, 1], "newtonclassifier__solver__xi": [0.2]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(x, y)
    assert (search.best_params_["newtonclassifier__C"], search.score(x, y) > 0.9) == (1, True)
    assert search.best_estimator_[-1].model_.result["settings"]["xi"] == 0.2
    assert search.classes_[search.predict_proba(x).argmax(1)].tolist() == search.predict(x).tolist()


def test_images_and_labels_in_any_form():
    (x, y), classifier = stripes(60), NewtonClassifier(TINY, C=1, steps=8)
    rows, expected = x.reshape(60, -1), clone(classifier).fit(x, y).predict(x)
    assert classifier.fit(rows, np.eye(3)[y]).predict(x).tolist() == expected.tolist()
    assert classifier.fit(x, y).predict(rows).tolist() == expected.tolist()
    found = classifier.fit(scipy.sparse.csr_array(rows), 2.0 * y).predict(rows.astype(object))
    assert (found.dtype, found.tolist()) == (np.float64, (2 * expected).tolist())
    with pytest.raises(ValueError, match="35 features"):
        classifier.predict(scipy.sparse.csr_array(rows[:, :35]))
    first, second = (clone(classifier).set_params(random_state=None).fit(x, y) for _ in range(2))
    assert first.model_.result["params_sha256"] != second.model_.result["params_sha256"]


def test_a_shape_that_could_be_channels_first_is_kept():
    x, y = np.random.default_rng(0).random((12, 2 * 3 * 5)), np.arange(12) % 2
    fitted = NewtonClassifier("Swift0", "adam", steps=0, dim=(3, 2, 5)).fit(x, y)
    assert fitted.model_.net.input_shape == (3, 2, 5)


@pytest.mark.parametrize("classifier", [NewtonClassifier(steps=20), AutoClassifier(5, options={"steps": 10})])
def test_rows_that_are_no_image_get_a_dense_network(classifier):
    x, y = load_wine(return_X_y=True)  # Its 13 columns differ a thousandfold in size.
    assert classifier.fit(x[::2], y[::2]).score(x[1::2], y[1::2]) > 0.88
    assert [layer.kind for layer in classifier.model_.net.layers] == ["dense", "relu", "dense"]


def test_wrong_parameters_name_the_right_ones():
    with pytest.raises(ValueError, match="newton has no rate; it has .*xi"):
        NewtonClassifier().set_params(solver__rate=1)
    with pytest.raises(ValueError, match="AutoClassifier"):
        NewtonClassifier(solver="auto").fit(*stripes(9))


def test_a_table_with_a_square_number_of_columns_is_no_image():
    x = np.random.default_rng(0).normal(size=(200, 64)) * np.geomspace(1, 1000, 64)
    table = NewtonClassifier(solver="adam", steps=0).fit(x, x[:, 0] > 0)
    assert (table.model_.net.input_shape, len(table.predict(1000 * x))) == ((1, 1, 64), 200)
    sample = snn.load_dataset()[:200]
    rows = StandardScaler().fit_transform(sample.images[:, ::2, ::2].reshape(200, -1))
    assert NewtonClassifier(solver="adam", steps=0).fit(rows, sample.labels).model_.net.input_shape == (
        14,
        14,
        1,
    )


@pytest.mark.parametrize(
    "regressor", [NewtonRegressor(steps=10), AutoRegressor(options={"horizon": 150, "devices": 1})]
)
def test_a_regressor_gives_numbers_in_the_shape_and_units_of_its_targets(regressor):
    rows = np.random.default_rng(0).normal(size=(300, 3))
    y = 1e6 + np.column_stack([rows[:, 0] * rows[:, 1], rows[:, 2]])
    for targets in (y, y[:, 0]) if isinstance(regressor, NewtonRegressor) else (y[:, :1],):
        fitted = clone(regressor).fit(rows[:250], targets[:250])
        assert (fitted.predict(rows).shape, fitted.score(rows[250:], targets[250:]) > 0.9) == (
            targets.shape,
            True,
        )
