"""simpleNN's MATLAB interface."""

from simplenn_jax.compat.matlab import cnn_predict, cnn_train

__all__ = ["cnn_predict", "cnn_train"]
