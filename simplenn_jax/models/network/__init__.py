"""Networks: layer descriptions, shapes, presets, and the forward pass."""
