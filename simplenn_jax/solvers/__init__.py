"""Solvers: hyperparameters, with a pure `init` and `step`."""
