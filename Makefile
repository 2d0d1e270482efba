PYTHON ?= python3
# Pinned so that every checkout computes the same numbers. Any torch from 2.11 on works: make TORCH=torch
TORCH ?= torch==2.13.0
BIN = .venv/bin
# Tests run in parallel, so idle OpenMP and BLAS threads must not spin. Cached bytecode speeds up their many processes.
PYTEST = PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 $(BIN)/pytest

.PHONY: quickstart test lint test-all test-fast test-gpu test-oldest

quickstart: .venv/ready
	$(BIN)/ablator run quickstart

test: lint test-all

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Many tests wait for SLURM, so there is one process more than a two-core machine has cores.
test-all: .venv/ready
	$(PYTEST) --numprocesses 3 --dist worksteal --durations 10

test-fast: .venv/ready
	$(PYTEST) --numprocesses 2 --dist worksteal -m "not slow"

# PHOTOS names the photos for the benchmark of one whole run. The default is the sample photos.
test-gpu: .venv/ready
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("test-gpu needs a GPU that torch can use")'
	$(PYTEST) --numprocesses 6 -m cuda tests/cuda
	$(BIN)/python benchmarks/gpu.py $(if $(PHOTOS),--data $(PHOTOS))

# A subset of the tests, on the oldest release of each library that pyproject.toml admits. Torch stays as it is.
test-oldest: .venv/oldest/ready
	PYTHONPATH=$(CURDIR)/.venv/oldest $(PYTEST) --numprocesses 2 tests/core/data/test_readers.py \
		tests/ablator/report tests/test_docs.py tests/test_results.py \
		-k "not (notebook or wheel or shipped_grids or example_gives or tutorial or import_torch or compile or test_page)"

.venv/oldest/ready: .venv/ready
	rm -rf .venv/oldest
	sed -n '/^dependencies/,/^]/s/^ *"\([a-z0-9-]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml | grep -v ^torch \
		| $(BIN)/pip install --quiet --no-compile --target .venv/oldest --requirement /dev/stdin
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
