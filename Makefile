PYTHON ?= python3
BIN := .venv/bin
# `make test-fake-cuda CUDA_VENV=FOLDER` uses an environment that already has PyTorch's CUDA build.
CUDA_VENV ?= .venv-cuda
FROM_SOURCE := PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}"
# `make gpu` installs nothing, because a machine with a GPU may be offline and have its own PyTorch.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
OUT ?= runs/gpu

.PHONY: setup demo test test-outside test-install test-lowest test-fake-cuda gpu lint docs

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "seqsmith needs Python 3.11 or newer: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q src
	touch $@

demo: setup
	$(BIN)/seqsmith demo

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

test-outside: setup
	$(BIN)/pytest -m outside

test-install: setup
	tests/install.sh

test-lowest: setup
	tests/install.sh lowest

.venv-cuda/.installed: pyproject.toml constraints.txt
	test -x .venv-cuda/bin/pip || $(PYTHON) -m venv .venv-cuda
	grep -v '^torch==' constraints.txt > .venv-cuda/constraints.txt
	.venv-cuda/bin/pip install --no-compile --constraint .venv-cuda/constraints.txt torch==2.14.1 --editable '.[dev]'
	touch $@

test-fake-cuda: $(filter .venv-cuda/.installed,$(CUDA_VENV)/.installed)
	$(FROM_SOURCE) OMP_NUM_THREADS=1 $(CUDA_VENV)/bin/python -m pytest -k fake --junitxml build/fake-cuda.xml \
		$$(grep -rl --include 'test_*.py' FakeTensorMode tests)
	@! grep -q '<skipped' build/fake-cuda.xml || { echo "Tests were skipped: they need PyTorch's CUDA build."; exit 1; }

gpu:
	$(FROM_SOURCE) $(GPU_PYTHON) benchmarks/gpu.py --out "$(OUT)" $(ARGS)

docs: setup
	$(BIN)/python -c 'from seqsmith.config.reference import manual_page; print(manual_page(), end="")' > docs/settings.md

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
