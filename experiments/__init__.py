"""One script a question. Run each from the repository root: python -m experiments.GROUP.NAME --help."""
