"""The doors: `train`, `auto`, `fit`, `reproduce` and `sweep`."""
