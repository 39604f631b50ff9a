"""How raw pixels become a network's input."""

import dataclasses

import numpy as np

from simplenn_jax.base.errors import check_real, notice, warn
from simplenn_jax.base.mapped import blocks


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessing:
    """x / scale - mean. `peak` is the largest magnitude in training, or None if that is unknown."""

    scale: float
    mean: np.ndarray
    peak: float | None = None

    def check(self, images: np.ndarray, part: str) -> None:
        """Warn about images on a clearly different scale from training."""
        peak = peak_of(images)
        if self.peak and peak and not 1 / 16 < peak / self.peak < 16:
            warn(f"the {part} data reaches {peak:g} but the training data {self.peak:g}; give both one scale")


def value_range(images: np.ndarray) -> tuple[float, float]:
    lows, highs = zip(*((images[part].min(), images[part].max()) for part in blocks(images)), strict=True)
    return float(min(lows)), float(max(highs))


def peak_of(images: np.ndarray) -> float:
    return max(map(abs, value_range(images)))


def default_scale(images: np.ndarray) -> float:
    """255 for 8-bit ranges; 1 for pixels that fill -1 to 1, or standardised ones; else their peak."""
    low, high = value_range(images)
    peak = max(-low, high)
    if peak == 0 or (peak > 0.25 and (peak <= 1.001 or (peak <= 32 and low < 0))):
        return 1.0
    return 255.0 if 32 < peak <= 255 else peak


def learn(images: np.ndarray, scale: float | None = None, by_channel: bool = False) -> Preprocessing:
    if scale is None:
        scale, (low, high) = default_scale(images), value_range(images)
        notice(f"pixels run from {low:g} to {high:g}, and are divided by {scale:g} (--scale)")
    check_real("scale", scale, "(0, inf)")
    total = sum(images[part].sum(0, np.float64) for part in blocks(images))
    total = np.broadcast_to(np.mean(total, (0, 1)), images.shape[1:]) if by_channel else np.asarray(total)
    return Preprocessing(float(scale), total / len(images) / scale, peak_of(images))
