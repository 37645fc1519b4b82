# Each target sets up what it needs under .venv. docs/contributing.md describes them.

PYTHON ?= python3
BIN := .venv/bin
# The CUDA major version of the NVIDIA driver, if there is one.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: \([0-9]*\).*/\1/p')
GPU_EXTRA := $(if $(CUDA),cu$(if $(filter 12,$(CUDA)),12,13))
COMMA := ,
# Without a GPU the tests still compile every kernel, so they need the compiler but not NCCL.
COMPILER := $(if $(GPU_EXTRA),".[$(GPU_EXTRA)$(COMMA)cublas-$(GPU_EXTRA)]","numba-cuda[cu13]==0.30.*" "cuda-core[minimal-sysctk13]")

# The tests start hundreds of processes, each of which would compile the package's source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-examples test-gpu test-laptop test-notebook test-oldest test-newest
.PHONY: resolve lint docs

demo: .venv/base
	$(BIN)/refimpl demo

# Many tests wait on peers, so three workers fill two cores. On a GPU, the tests of one process run
# first, and fill the cache of kernels. The GPU has room for only so many processes, and ranks take
# turns on it, so the tests with many ranks go one at a time.
TIER := not exhaustive
RANK_WORKERS := 4
test-all: TIER := exhaustive or not exhaustive
test-all: RANK_WORKERS := 0
WORKERS := -n 3 --dist loadfile

test test-all: .venv/dev $(if $(CUDA),test-gpu)
	$(BIN)/pytest $(WORKERS) -m "($(TIER))$(if $(CUDA), and not gpu)"

test-examples: .venv/dev
	$(BIN)/pytest -n 2 -m "exhaustive and not gpu and not mpi" -k "examples or no_cuda or tiny" \
		tests/test_docs.py tests/course/test_lessons.py tests/torch/test_gpt2.py

# Starting ranks is most of the time. The tests that start their own go last, since each would end
# the shared ones. They use no gate (tests/comm/gate.py), so CUDA's usual 8 queues are enough. The
# shared ones take their files in order, so that PyTorch's many streams come after the gates.
test-gpu: .venv/dev
	$(BIN)/pytest -n auto --maxprocesses 8 -m "($(TIER)) and gpu and not gpu_ranks"
	$(BIN)/pytest -n $(RANK_WORKERS) --dist loadfile --no-loadscope-reorder \
		-m "($(TIER)) and gpu_ranks and not own_ranks"
	CUDA_DEVICE_MAX_CONNECTIONS=8 \
		$(BIN)/pytest -n $(RANK_WORKERS) --dist loadfile -m "($(TIER)) and own_ranks"

# The next four have an environment each, in .venv/NAME. The oldest packages have no wheels for a
# Python after 3.12, and the newest NumPy has none for 3.11.
OLDEST_PYTHON ?= >=3.11,<3.13
NEWEST_PYTHON ?= >=3.12
# The tests that run under those two, and the extras that they need besides CUDA's.
TESTS ?= tests
EXTRAS ?= torch mpi plot

# $(call environment,NAME,PYTHON,EXTRAS,OPTIONS,PACKAGES). It is made anew, so it holds nothing else.
define environment
$(BIN)/uv venv --quiet --clear --python "$(2)" .venv/$(1)
$(BIN)/uv pip install --quiet --python .venv/$(1) --only-binary :all: $(4) --editable . \
	--requirements pyproject.toml $(addprefix --extra=,$(3))
$(BIN)/uv pip install --quiet --python .venv/$(1) hypothesis markdown-it-py pytest pytest-timeout \
	pytest-xdist $(5)
@.venv/$(1)/bin/python -c "import sys, numpy; print('Python', sys.version.split()[0], 'and NumPy', numpy.__version__)"
endef

# The simulator, the local backend, the debugging tools, the checker, and the first examples.
LAPTOP_TESTS ?= tests/portability/laptop.py tests/kernels/test_simulated_loss.py \
	tests/jit/test_user.py tests/jit/simulator tests/local/test_local.py \
	tests/debug/races/test_missing_waits.py tests/debug/collectives/test_checker.py \
	tests/debug/trace/test_tracer.py tests/conformance/test_testing.py \
	$(foreach page,README docs/simple,"tests/test_docs.py::test_examples_run[$(page).md]")

# Windows writes to a pipe in a code page such as 1252, and not in UTF-8.
LAPTOP := PYTHONPATH=$(CURDIR)/tests/portability/without_posix PYTHONIOENCODING=cp1252 \
	REFIMPL_CACHE_DIR=$(CURDIR)/.venv/laptop/kernels
test-laptop: .venv/dev
	$(call environment,laptop,$(BIN)/python)
	$(LAPTOP) .venv/laptop/bin/refimpl demo
	$(LAPTOP) .venv/laptop/bin/refimpl doctor
	$(LAPTOP) .venv/laptop/bin/pytest -m "$(TIER) and not gpu and not mpi" $(LAPTOP_TESTS)

test-notebook: .venv/dev
	$(call environment,notebook,$(BIN)/python,cu12,--constraints tests/portability/notebooks/cu12.txt)
	.venv/notebook/bin/pytest tests/portability/t4.py

# Their kernel caches start empty, since a kernel from the cache would show nothing of the compiler.
# On Python 3.11, PyTorch 2.9's compiler imports setuptools without asking for it.
test-oldest: .venv/dev
	$(call environment,oldest,$(OLDEST_PYTHON),$(EXTRAS) cu12,--resolution lowest-direct,setuptools)
	REFIMPL_CACHE_DIR=$(CURDIR)/.venv/oldest/kernels \
		.venv/oldest/bin/pytest $(WORKERS) -m "$(TIER) and not gpu" $(TESTS)

test-newest: .venv/dev
	$(call environment,newest,$(NEWEST_PYTHON),$(EXTRAS) cu13)
	REFIMPL_CACHE_DIR=$(CURDIR)/.venv/newest/kernels \
		.venv/newest/bin/pytest $(WORKERS) -m "$(TIER) and not gpu" $(TESTS)

resolve: .venv/dev
	$(BIN)/pytest tests/portability/resolution.py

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
