"""How raw pixels become a network's input."""

import dataclasses

import numpy as np

from simplenn_jax.base.errors import InputError, check_real, notice
from simplenn_jax.base.mapped import blocks, collected

# Data is on another scale if its peak is this many times that of training, or that many times smaller.
# A few images may simply be dark, and get four times the room.
_RATIO, _FEW_IMAGES = 16, 16


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessing:
    """x / scale - mean. `peak` is the largest magnitude in training and `low` the least value, if known."""

    scale: float
    mean: np.ndarray
    peak: float | None = None
    low: float | None = None

    @property
    def takes_8_bits(self) -> bool:
        return 32 < (self.peak or 0) <= 255 and (self.low or 0) >= 0

    @property
    def takes_units(self) -> bool:
        """Whether the training data ran from 0 to 1."""
        return 0.25 < (self.peak or 0) <= 1.001 and self.low is not None and self.low >= 0

    def on_its_scale(self, images: np.ndarray, part: str) -> np.ndarray:
        """`images` as they are, or converted between 8 bits and floats from 0 to 1; or a refusal."""
        if not self.peak:
            return images
        low, high = value_range(images)
        peak, is_8_bit = max(-low, high), images.dtype == np.uint8
        takes_8_bits, takes_units = self.takes_8_bits, self.takes_units
        if peak == 0 or (takes_8_bits and is_8_bit and peak > 1):
            return images
        if takes_8_bits and not is_8_bit and low >= 0 and high <= 1.001:
            notice(
                f"the {part} data runs from 0 to 1 and the training data to 255, so it is multiplied by 255"
            )
            return _times(images, 255)
        if takes_units and is_8_bit and peak > _RATIO:
            notice(
                f"the {part} data has 8 bits and the training data ran from 0 to 1, so it is divided by 255"
            )
            return _times(images, 1 / 255)
        least = self.peak / _RATIO / (4 if len(images) < _FEW_IMAGES else 1)
        most = 2 * max(255 * takes_8_bits, takes_units) or _RATIO * self.peak
        is_standardised = (takes_8_bits or takes_units) and low < -peak / 8
        if is_standardised or not least < peak < most:
            raise InputError(
                f"the {part} data runs from {low:g} to {high:g}, but the training data reached "
                f"{self.peak:g}; bring its pixels to the scale that the model was trained on"
            )
        return images


def _times(images: np.ndarray, factor: float) -> np.ndarray:
    def block(part: slice) -> np.ndarray:
        scaled = images[part].astype(np.float64) * factor
        # Floats that were 8-bit values become those values again.
        return np.where(np.abs(scaled - scaled.round()) < 1e-4, scaled.round(), scaled)

    return collected(images.shape, np.float32, map(block, blocks(images)))


def value_range(images: np.ndarray) -> tuple[float, float]:
    lows, highs = zip(*((images[part].min(), images[part].max()) for part in blocks(images)), strict=True)
    return float(min(lows)), float(max(highs))


def default_scale(images: np.ndarray) -> float:
    """255 for 8-bit ranges; 1 for pixels that fill -1 to 1, or standardised ones; else their peak."""
    low, high = value_range(images)
    peak = max(-low, high)
    if peak == 0 or (peak > 0.25 and (peak <= 1.001 or (peak <= 32 and low < 0))):
        return 1.0
    return 255.0 if 32 < peak <= 255 else peak


def learn(images: np.ndarray, scale: float | None = None, by_channel: bool = False) -> Preprocessing:
    low, high = value_range(images)
    if scale is None:
        scale = default_scale(images)
        notice(f"pixels run from {low:g} to {high:g}, and are divided by {scale:g} (--scale)")
    check_real("scale", scale, "(0, inf)")
    total = sum(images[part].sum(0, np.float64) for part in blocks(images))
    total = np.broadcast_to(np.mean(total, (0, 1)), images.shape[1:]) if by_channel else np.asarray(total)
    return Preprocessing(float(scale), total / len(images) / scale, max(-low, high), low)
