"""Convolutions and pooling windows, in the forms that XLA runs fastest."""
