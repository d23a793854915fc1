PYTHON ?= python3
BIN := .venv/bin
PIP ?= $(BIN)/pip

.PHONY: demo test lint pytest

demo: .venv/installed
	$(BIN)/rcal demo

test: lint pytest

pytest: .venv/installed-dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) install --quiet --editable ".[dev]"
	touch $@ .venv/installed
