PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
RECIPE ?= examples/mixed.yaml
HOST ?= 127.0.0.1
PORT ?= 8000

UV_VERSION := 0.13.15
UV := .tools/bin/uv
BIN := .venv/bin

.PHONY: install serve test test-slow lint pin

install: .venv/.package

serve: install
	$(BIN)/vllm serve $(MODEL) --quantization mixedq --hf-overrides.mixedq $(RECIPE) --host $(HOST) --port $(PORT) $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

# Most of these keep one core busy. OpenMP threads that spin would starve the other workers.
test-slow: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -m slow -n auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pin: $(UV)
	$(UV) pip compile pyproject.toml --all-extras --universal --python-version 3.11 --no-header --no-annotate -q -o requirements.txt

# Debian's Python can come without ensurepip, and then has only the system's pip.
$(UV):
	($(PYTHON) -m venv .tools && .tools/bin/pip install -q uv==$(UV_VERSION)) \
		|| (rm -rf .tools && $(PYTHON) -m pip install -q --target .tools uv==$(UV_VERSION))

# Without bytecode, importing vLLM takes several times as long wherever Python may not write any.
.venv/.dependencies: requirements.txt | $(UV)
	$(UV) venv -q --allow-existing --python $(PYTHON) .venv
	$(UV) pip install --python $(BIN)/python --compile-bytecode -r requirements.txt
	touch $@

.venv/.package: .venv/.dependencies pyproject.toml setup.py $(wildcard csrc/*/*)
	$(UV) pip install --python $(BIN)/python --no-deps --reinstall-package vllm-mixedq -e .
	$(BIN)/python -m compileall -q vllm_mixedq
	touch $@
