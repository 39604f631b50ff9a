"""Running solvers: the loop, trained models, run folders and sweeps."""
