PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-outside test-install test-lowest lint docs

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

docs: setup
	$(BIN)/python -c 'from seqsmith.config.reference import manual_page; print(manual_page(), end="")' > docs/settings.md

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
