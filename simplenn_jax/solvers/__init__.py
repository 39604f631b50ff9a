"""Solvers: hyperparameters, with a pure `init` and `step`. Importing a file here registers its solvers."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
