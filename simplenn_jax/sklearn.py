"""scikit-learn estimators. They need the extra: pip install "simplenn-jax[sklearn]"."""

import contextlib
import dataclasses
import math
import numbers
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from simplenn_jax.base.errors import InputError, notice
from simplenn_jax.config.solvers import as_solver
from simplenn_jax.data.dataset import Dataset
from simplenn_jax.data.images import Dim, check_dim, clean_images, square_dim
from simplenn_jax.data.kinds import CLASSIFICATION, REGRESSION
from simplenn_jax.data.labels import classes_of, clean_labels
from simplenn_jax.data.limits import check_room
from simplenn_jax.models.network.layers.activations import Relu
from simplenn_jax.models.network.layers.dense import Dense
from simplenn_jax.models.network.network import Network
from simplenn_jax.models.network.presets import PRESETS, preset
from simplenn_jax.runs.auto import auto
from simplenn_jax.runs.train import train
from simplenn_jax.solvers.solver import Solver
from simplenn_jax.store.networks import declared_input, is_network_file
from simplenn_jax.trained.model import Model

_HIDDEN_UNITS = 128
_SAMPLED_ROWS, _LEAST_LIKENESS = 1000, 0.2
_ANY_ARRAY: dict[str, Any] = {"accept_sparse": "csr", "allow_nd": True}


def _has_pixels(rows: np.ndarray, side: int) -> bool:
    """Whether the values are 8-bit ones, or else are like those that would stand below them in an image."""
    is_8_bit = rows.min() >= 0 and 32 < rows.max() <= 255 and np.array_equal(rows, rows.round())
    centred = rows - rows.mean(0)
    standard = centred / np.maximum(centred.std(0), 1e-30)
    return bool(is_8_bit or np.mean(standard[:, side:] * standard[:, :-side]) > _LEAST_LIKENESS)


def _are_images(X: Any, net: Any) -> bool:
    """Whether the rows are square images, and large enough for the preset or else for CNN_4layers."""
    if (dim := square_dim(X.shape[1])) and dim[1] > 1 and _has_pixels(_dense(X[:_SAMPLED_ROWS]), dim[1]):
        with contextlib.suppress(InputError):
            return preset(net or "CNN_4layers", dim).outputs > 0
    return False


def _dense(rows: Any) -> np.ndarray:
    check_room(rows.shape, 8)
    return (rows if isinstance(rows, np.ndarray) else rows.toarray()).astype(np.float64)


class _Estimator(BaseEstimator):
    """scikit-learn's side of the contract. A subclass says how to train."""

    net: Any
    dim: Dim | None
    pixel_order: str
    random_state: Any

    def _train(self, data: Dataset, net: Any, seed: int) -> Model:
        raise NotImplementedError

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags

    def _fit(self, X: Any, y: Any, task: str, outputs: int) -> None:
        net, self.scaler_, self._flat = self.net, None, X.ndim == 2
        declared = declared_input(net) if is_network_file(net) else getattr(net, "input_shape", None)
        dim = self.dim or declared
        if self._flat and dim is None and net in (None, *PRESETS) and not _are_images(X, net):
            notice(
                f"rows of {X.shape[1]} values are no image, so they get a dense network; `dim` sets a shape"
            )
            dim, self.scaler_ = (1, 1, X.shape[1]), StandardScaler().fit(_dense(X))
            net = Network(dim, (Dense(_HIDDEN_UNITS), Relu(), Dense(outputs)))
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        model = self._train(Dataset(self._images(X, dim), y, source={}, task=task), net, int(seed))
        if model.result["status"] == "diverged":
            raise FloatingPointError("training diverged; try a lower learning rate")
        if self.scaler_ and model.preprocessing:  # A table's rows may lie far from those of training.
            model = dataclasses.replace(
                model, preprocessing=dataclasses.replace(model.preprocessing, peak=None)
            )
        self.model_ = model

    def _images(self, X: Any, dim: Any) -> np.ndarray:
        return clean_images(self.scaler_.transform(_dense(X)) if self.scaler_ else X, dim, self.pixel_order)

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "model_")
        # Images may come as rows although they were fitted as arrays, or the other way round.
        if self._flat and len(X.shape if hasattr(X, "shape") else np.asarray(X).shape) < 3:
            X = validate_data(self, X, reset=False, **_ANY_ARRAY)
        return self.model_.scores(self._images(X, check_dim(self.model_.net.input_shape)))


class _Classifier(ClassifierMixin, _Estimator):
    def fit(self, X: Any, y: Any) -> Self:
        if (labels := np.asarray(y)).ndim == 2 and labels.shape[1] > 1:  # One-hot, or a row.
            y = clean_labels(labels)
        X, y = validate_data(self, X, y, **_ANY_ARRAY)  # pyright: ignore[reportAssignmentType]
        check_classification_targets(y)
        self._fit(X, y, CLASSIFICATION, len(classes_of(clean_labels(y))))
        self.classes_ = np.unique(y)
        return self

    def predict(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        return self.classes_[scores.argmax(1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        return self.model_.probabilities(scores)


class _Regressor(RegressorMixin, _Estimator):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **_ANY_ARRAY)  # pyright: ignore[reportAssignmentType]
        self._output_shape = y.shape[1:]
        self._fit(X, y, REGRESSION, math.prod(y.shape[1:]))
        return self

    def predict(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        return self.model_.meaning.decoded(scores).reshape(len(scores), *self._output_shape)


class _ByTrain(_Estimator):
    def __init__(
        self,
        net: Any = "CNN_4layers",
        solver: Any = "newton",
        *,
        C: float | None = None,
        loss: str = "mse",
        steps: int | None = None,
        time_max: float | None = None,
        dim: Dim | None = None,
        pixel_order: str = "row",
        random_state: Any = 0,
    ) -> None:
        self.net, self.solver, self.C, self.loss, self.steps = net, solver, C, loss, steps
        self.time_max, self.dim, self.pixel_order = time_max, dim, pixel_order
        self.random_state = random_state

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        fields = vars(self.solver) if deep and isinstance(self.solver, Solver) else {}
        return super().get_params(deep) | {f"solver__{name}": value for name, value in fields.items()}

    def set_params(self, **params: Any) -> Self:
        nested = {name: params.pop(name) for name in list(params) if name.startswith("solver__")}
        super().set_params(**params)
        if nested:  # A solver is frozen, so it is replaced.
            solver: Any = as_solver(self.solver)
            fields = {name.removeprefix("solver__"): value for name, value in nested.items()}
            if unknown := fields.keys() - vars(solver).keys():
                raise InputError(f"{solver.name} has no {min(unknown)}; it has {', '.join(vars(solver))}")
            self.solver = dataclasses.replace(solver, **fields)
        return self

    def _train(self, data: Dataset, net: Any, seed: int) -> Model:
        if "auto" in (self.solver, self.net):
            raise InputError("for `auto`, use simplenn_jax.sklearn.AutoClassifier or AutoRegressor")
        options = {name: getattr(self, name) for name in ("C", "loss", "steps", "time_max")}
        return train(data, net, self.solver, seed=seed, **options)


class _ByAuto(_Estimator):
    def __init__(
        self,
        time_max: float | None = 60,
        *,
        net: Any = None,
        C: float | None = None,
        dim: Dim | None = None,
        pixel_order: str = "row",
        random_state: Any = 0,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.time_max, self.net, self.C, self.dim = time_max, net, C, dim
        self.pixel_order, self.random_state, self.options = pixel_order, random_state, options

    def _train(self, data: Dataset, net: Any, seed: int) -> Model:
        options: dict[str, Any] = {"net": net, "C": self.C, "seed": seed} | (
            {"flip": False} if self.scaler_ else {}
        )
        return auto(data, self.time_max, **options | (self.options or {}))


class NewtonClassifier(_Classifier, _ByTrain):
    """`train` as an estimator. X is NHWC images, or rows, which hold channel planes where they are images.

    Rows are images if `dim` or the network gives a shape, or if they are square images that the preset can
    take. Other rows are standardised by `scaler_`, and get a dense network in place of the preset. A
    solver's fields are nested parameters, such as `solver__xi`. After `fit`, `model_` is the `Model`.
    """


class NewtonRegressor(_Regressor, _ByTrain):
    """Like `NewtonClassifier`, for one or several numbers per instance."""


class AutoClassifier(_Classifier, _ByAuto):
    """`auto` as an estimator, for the same X as `NewtonClassifier`. Whatever is None is chosen by rule.

    `options` holds any further arguments of `auto`, such as `{"flip": False}`.
    """


class AutoRegressor(_Regressor, _ByAuto):
    """Like `AutoClassifier`, for one or several numbers per instance."""
