PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: serve test test-ray check-deploy lint bench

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

# Ray brings uvloop, which uvicorn would pick up, so it gets an environment of its own.
test-ray:
	$(MAKE) VENV=.venv-ray .venv-ray/.ray
	.venv-ray/bin/pytest --timeout 600 tests/deploy/test_ray_serve.py $(ARGS)

# Needs promtool, kubectl and Docker Compose, but no Docker engine and no cluster.
COMPOSE ?= docker compose
check-deploy: $(VENV)/.schemas
	promtool check config --syntax-only deploy/compose/prometheus.yaml
	promtool test rules tests/deploy/alerts.yaml
	HORNBEAM_API_KEY=key GRAFANA_PASSWORD=password \
		$(COMPOSE) -f deploy/compose/compose.yaml -f deploy/compose/gpu.yaml config --quiet
	mkdir -p build
	kubectl kustomize deploy/kubernetes/cpu --output build/cpu.yaml
	kubectl kustomize deploy/kubernetes/gpu --output build/gpu.yaml
	$(BIN)/kubernetes-validate --strict build/cpu.yaml build/gpu.yaml

$(VENV)/.ray: $(VENV)/.test
	$(INSTALL) '.[ray]'
	touch $@

$(VENV)/.schemas: | $(BIN)/python
	$(BIN)/python -m pip install --quiet kubernetes-validate
	touch $@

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
