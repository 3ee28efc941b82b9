PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/pytest --timeout 600
# A file stays in one process, so that its tests share their models and servers.
ON_TWO_CORES := --numprocesses 2 --dist loadfile

.PHONY: serve test test-all test-slow test-checked test-gpu bench-gpu test-ray check-deploy lint bench bench-peers

serve: $(VENV)/.serve
	$(BIN)/hornbeam serve $(ARGS)

test: $(VENV)/.test
	$(PYTEST) $(ON_TWO_CORES) -m "not slow" $(ARGS)

test-all: test test-slow test-checked

test-slow: $(VENV)/.test
	$(PYTEST) $(ON_TWO_CORES) -m slow $(ARGS)

# The other runs give each process one thread. This one has the oracles of all compiled code.
CHECKED_TESTS := tests/gpu/test_invariants.py $(addprefix tests/engine/, jit kernels/test_cpu.py \
	kernels/test_threads.py model/test_architectures.py search catalog cache drafts test_invariants.py)
test-checked: $(VENV)/.test
	NUMBA_BOUNDSCHECK=1 NUMBA_NUM_THREADS=2 OMP_NUM_THREADS=2 MKL_NUM_THREADS=2 \
		$(PYTEST) -m "not hub" -k "not without_avx512" $(CHECKED_TESTS) $(ARGS)

lint: $(VENV)/.test build/src/hornbeam
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p hornbeam
	PYTHONPATH=build/src $(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# OpenVINO's exporter needs an older transformers, and brings a torchvision that may not import.
bench-peers:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --constraint constraints.txt \
		ctranslate2 openvino-genai optimum-intel sentencepiece torch
	.venv-peers/bin/pip uninstall --quiet --yes torchvision

# These two install nothing: a GPU host has its own torch, and may have no network.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
SOURCE_PATH := PYTHONPATH=build/src$(if $(PYTHONPATH),:$(PYTHONPATH))
GPU_TESTS := tests/gpu tests/engine/kernels/test_triton.py tests/engine/kernels/test_triton_engine.py

test-gpu: build/src/hornbeam
	$(SOURCE_PATH) $(GPU_PYTHON) -m pytest -rs -m "gpu or triton" $(GPU_TESTS) $(ARGS)

bench-gpu: build/src/hornbeam
	$(SOURCE_PATH) $(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

# Ray brings uvloop, which uvicorn would pick up, so it gets an environment of its own.
# Its replicas listen on every interface, so the tests run where there is only loopback.
ISOLATE ?= unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh
test-ray:
	$(MAKE) VENV=.venv-ray .venv-ray/.ray
	$(ISOLATE) .venv-ray/bin/pytest --timeout 600 tests/deploy/test_ray_*.py $(ARGS)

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
	kubectl kustomize deploy/kubernetes/live --output build/live.yaml
	$(BIN)/kubernetes-validate --strict build/cpu.yaml build/gpu.yaml build/live.yaml

$(VENV)/.bench: $(VENV)/.serve
	$(INSTALL) '.[bench]'
	touch $@

$(VENV)/.ray: $(VENV)/.test
	$(INSTALL) '.[ray]'
	touch $@

$(VENV)/.schemas: | $(BIN)/python
	$(BIN)/python -m pip install --quiet kubernetes-validate
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.serve: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[lora]'
	touch $@

$(VENV)/.test: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[test]'
	touch $@ $(VENV)/.serve

# mypy and import-linter need to see the two source folders under their installed names.
build/src/hornbeam:
	mkdir -p $@
	ln -s ../../../app ../../../engine $@
