"""The files that we read and write: models, checkpoints, networks and tables."""
