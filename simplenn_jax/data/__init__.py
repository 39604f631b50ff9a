"""Data sets: reading, checking and preprocessing. Nothing here imports JAX."""
