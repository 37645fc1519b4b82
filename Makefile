# Each target sets up what it needs in .venv.

PYTHON ?= python3
BIN := .venv/bin
# The CUDA major version of the NVIDIA driver, if there is one.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: \([0-9]*\).*/\1/p')
GPU_EXTRA := $(if $(CUDA),cu$(if $(filter 12,$(CUDA)),12,13))
# Without a GPU the tests still compile every kernel, so they need the compiler but not NCCL.
COMPILER := $(if $(GPU_EXTRA),".[$(GPU_EXTRA)]","numba-cuda[cu13]")

.PHONY: demo test lint docs

demo: .venv/base
	$(BIN)/refimpl demo

# Many tests wait on peers, so three workers fill two cores. Ranks that share a GPU take turns on
# it, so its tests are quickest one at a time.
test: .venv/dev
	$(BIN)/pytest -n 3 --dist loadfile $(if $(CUDA),-m "not gpu" && $(BIN)/pytest -m gpu)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev
	$(BIN)/sphinx-build -W --keep-going -b html docs docs/_build/html

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".$(if $(GPU_EXTRA),[$(GPU_EXTRA)])"
	touch $@

# PyTorch is the tests' second opinion, so they hold it to one version.
.venv/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev,docs,mpi,plot]" $(COMPILER) "torch==2.13.0"
	touch $@
