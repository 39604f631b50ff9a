"""Knowing exact copies of training images, which tell nothing of how a model does on new ones."""

import hashlib

import numpy as np

from simplenn_jax.base.mapped import blocks


def _digest(image: np.ndarray) -> bytes:
    if image.dtype != np.uint8:  # The same pixels have one digest, whatever type their set has.
        narrow = image.clip(0, 255).astype(np.uint8)
        image = narrow if np.array_equal(narrow, image) else image
    return hashlib.sha256(np.ascontiguousarray(image).data).digest()[:8]


def digests_of(images: np.ndarray) -> np.ndarray:
    """64 bits for each image."""
    return np.frombuffer(b"".join(_digest(image) for part in blocks(images) for image in images[part]), "<u8")
