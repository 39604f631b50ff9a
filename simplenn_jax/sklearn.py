"""A scikit-learn classifier. It needs the extra: pip install "simplenn-jax[sklearn]"."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from simplenn_jax.data.dataset import Dataset
from simplenn_jax.data.images import Dim, clean_images
from simplenn_jax.runs.train import train


class NewtonClassifier(ClassifierMixin, BaseEstimator):
    """X is NHWC images, or flat rows of channel planes with `dim`. The arguments are those of `train`.

    After `fit`, `model_` is the trained `Model`.
    """

    def __init__(
        self,
        net: Any = "CNN_4layers",
        solver: Any = "newton",
        *,
        C: float = 0.01,
        loss: str = "mse",
        steps: int | None = None,
        time_max: float | None = None,
        dim: Dim | None = None,
        pixel_order: str = "row",
        random_state: int = 0,
    ) -> None:
        self.net, self.solver, self.C, self.loss, self.steps = net, solver, C, loss, steps
        self.time_max, self.dim, self.pixel_order, self.random_state = (
            time_max,
            dim,
            pixel_order,
            random_state,
        )

    def fit(self, X: Any, y: Any) -> Self:
        data = Dataset(
            clean_images(X, self.dim or getattr(self.net, "input_shape", None), self.pixel_order), y
        )
        options = {name: getattr(self, name) for name in ("C", "loss", "steps", "time_max")}
        model = train(data, self.net, self.solver, seed=self.random_state, **options)
        if model.result["status"] == "diverged":
            raise FloatingPointError("training diverged; try a lower learning rate")
        self.model_, self.classes_, self.n_features_in_ = model, model.labels, np.shape(X)[1]
        return self

    def _images(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return clean_images(X, self.model_.net.input_shape, self.pixel_order)  # pyright: ignore[reportArgumentType]

    def predict(self, X: Any) -> np.ndarray:
        images = self._images(X)
        return self.model_.predict(images)

    def predict_proba(self, X: Any) -> np.ndarray:
        images = self._images(X)
        return self.model_.predict_proba(images)
