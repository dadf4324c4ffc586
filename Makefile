PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA_VENV ?= .venv-cuda
CUDA_TORCH ?= torch==2.14.1
GPU ?= h100-80g
RANKS ?= 1
SIMULATE := $(CUDA_VENV)/bin/python scripts/simulate.py
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# Tiny models gain nothing from threads, so the tests run as two processes of one thread each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses 2

.PHONY: demo test test-full lint dry-run test-dry-run simulate test-simulated test-races gpu-wheels

demo: $(VENV)/.installed
	$(BIN)/python scripts/demo.py

test: $(VENV)/.installed-dev
	$(PYTEST) --dist worksteal -m "not full"

# A file stays in one process, so that two real checkpoints are never in memory at once.
test-full: test
	$(PYTEST) --dist loadfile -m full

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

dry-run: $(CUDA_VENV)/.installed
	@$(CUDA_VENV)/bin/python scripts/dry_run.py $(ARGS)

test-dry-run: $(CUDA_VENV)/.installed
	$(CUDA_VENV)/bin/python -m pytest -q tests/dry_run

simulate: $(CUDA_VENV)/.installed
	@$(SIMULATE) --gpu $(GPU) --ranks $(RANKS) -- $(ARGS)

test-simulated: test-races test-on-h100-80g test-on-rtx4090-24g

test-races: $(CUDA_VENV)/.installed
	OMP_NUM_THREADS=1 $(SIMULATE) --module pytest -- -q tests/dry_run/races.py

test-on-%: $(CUDA_VENV)/.installed
	OMP_NUM_THREADS=1 $(SIMULATE) --gpu $* --module pytest -- -q tests/gpu/test_journeys.py $(ARGS)

gpu-wheels: $(VENV)/.installed
	$(BIN)/python scripts/gpu_wheels.py $(ARGS)

$(CUDA_VENV)/.installed: pyproject.toml
	@test -d $(CUDA_VENV) || $(PYTHON) -m venv $(CUDA_VENV)
	@$(CUDA_VENV)/bin/python -m pip install --quiet $(CUDA_TORCH) --editable ".[dev]" >&2
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev]"
	touch $@ $(VENV)/.installed
