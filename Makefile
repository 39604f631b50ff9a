PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test check format bench gpu-check

run: .venv/.installed  ## Train on the packaged sample
	$(BIN)/simplenn auto --time_max 20

test: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/pyright

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: .venv/.bench  ## Time our kernels beside PyTorch's
	$(BIN)/python -m experiments.bench

gpu-check: .venv/.dev  ## A report on an accelerator. First run: .venv/bin/pip install "jax[cuda13]"
	$(BIN)/python -m experiments.gpu_check $(DATA)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@ .venv/.installed
