"""The run folder, checkpoints, file formats and their migrations."""
