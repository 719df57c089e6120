PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint docs wheel

demo: .venv/lab
	$(BIN)/talweg compare

test: .venv/dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# Builds the API reference from the docstrings.
docs: .venv/dev
	$(BIN)/python docs/make_api.py build/api

# Builds the wheel, installs it alone in a new environment, and takes a step outside the checkout.
wheel: .venv/dev
	bash .ci/wheel $(BIN)/python

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/lab .venv/dev: .venv/%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@
