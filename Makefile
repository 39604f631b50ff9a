PYTHON ?= python3
BIN := .venv/bin
QUICK := tests/data tests/kernels tests/release tests/solvers/test_reference.py tests/solvers/test_parts.py
EXTRAS := --extra sklearn --extra pretrained --extra onnx --extra tensorboard
NATIVE := simplenn_jax/kernels/native
BUILT_FROM := pyproject.toml setup.py $(wildcard $(NATIVE)/*)
CLANG ?= .tools/bin
UV_PIP = VIRTUAL_ENV=.venv-$* .venv-$*/bin/uv --system-certs pip

.PHONY: run test test-quick test-lowest test-newest check check-native sanitise format bench gpu-check

run: .venv/.installed  ## Train on the packaged sample
	$(BIN)/simplenn auto --time_max 20

test: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal

test-quick: .venv/.dev  ## For daily work
	$(BIN)/pytest -q -n 2 --dist worksteal $(QUICK)

# Our own dependencies are installed first and then pinned, so that the test tools cannot move them.
test-lowest: RESOLUTION := lowest-direct
test-newest: RESOLUTION := highest
test-lowest test-newest: test-%:  ## For the newest JAX, give PYTHON=python3.12 or later
	$(PYTHON) -m venv --clear .venv-$*
	.venv-$*/bin/pip install -q uv
	$(UV_PIP) install -q --resolution $(RESOLUTION) -r pyproject.toml $(EXTRAS)
	$(UV_PIP) freeze > .venv-$*/pins.txt
	$(UV_PIP) install -q -c .venv-$*/pins.txt -e ".[dev]"
	.venv-$*/bin/python -m pip list | grep -E "^(jax|jaxlib|optax|numpy|scipy) "
	.venv-$*/bin/pytest -q -n 2 --dist worksteal

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/pyright

check-native: .venv/.dev $(CLANG)/clang-tidy  ## With tools of your own: make check-native CLANG=/usr/bin
	$(CLANG)/clang-format --dry-run --Werror $(NATIVE)/*
	ls $(NATIVE)/*.cc | xargs -P 2 -I {} $(CLANG)/clang-tidy --quiet {} -- -std=c++20 --no-default-config \
		--target=x86_64-linux-gnu --sysroot=/ --gcc-install-dir="$$(dirname "$$(g++ -print-libgcc-file-name)")" \
		-isystem "$$($(BIN)/python -c 'import jax; print(jax.ffi.include_dir())')"

sanitise: .venv/.dev  ## After a change to the C++
	.ci/sanitise

.tools/bin/clang-tidy:
	micromamba create -q -y -p "$(CURDIR)/.tools" -c conda-forge clang-tools=18 clang=18

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: .venv/.bench  ## Time our kernels beside PyTorch's
	$(BIN)/python -m experiments.costs.bench

gpu-check: .venv/.dev  ## A report on an accelerator. First run: .venv/bin/pip install "jax[cuda13]"
	$(BIN)/python -m experiments.gpu.check $(DATA)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: $(BUILT_FROM) | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: $(BUILT_FROM) | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@ .venv/.installed
