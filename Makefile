PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: serve test lint bench

serve: $(VENV)/.serve
	$(BIN)/hornbeam serve $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses 2 --timeout 600 $(ARGS)

lint: $(VENV)/.test build/src/hornbeam
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p hornbeam
	PYTHONPATH=build/src $(BIN)/lint-imports

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.serve: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.test: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[test]'
	touch $@ $(VENV)/.serve

# mypy and import-linter need to see the two source folders under their installed names.
build/src/hornbeam:
	mkdir -p $@
	ln -s ../../../app ../../../engine $@
