PYTHON ?= python3
BIN := .venv/bin
PIP ?= $(BIN)/pip

.PHONY: demo test test-lowest lint pytest

demo: .venv/installed
	$(BIN)/rcal demo

test: lint pytest

pytest: .venv/installed-dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder

# The tests again, with each dependency at the lowest version that pyproject.toml allows. It needs uv.
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest --numprocesses=2 --dist=loadfile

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

.venv-lowest/installed: pyproject.toml
	uv venv --quiet --clear --python $(PYTHON) $(@D)
	uv pip compile --quiet --python $(@D) --resolution lowest --no-deps --output-file $(@D)/lowest.txt \
		--extra adapters --extra s3 pyproject.toml
	uv pip install --quiet --python $(@D) --constraints $(@D)/lowest.txt --editable ".[dev]"
	touch $@
