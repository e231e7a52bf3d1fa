PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
RECIPE ?= examples/mixed.yaml
HOST ?= 127.0.0.1
PORT ?= 8000
# Every SM that the project knows. The PTX lets a later GPU compile the kernels for itself.
WHEEL_SMS ?= 7.5 8.0 8.6 8.7 8.9 9.0 10.0 10.3 11.0 12.0+PTX 12.1

UV_VERSION := 0.13.15
UV := .tools/bin/uv
BIN := .venv/bin
WHEEL_BIN := .venv-wheel/bin
PREVIOUS_VLLM := 0.35
# Most tests keep one core busy. A file stays in one process, since its tests share engines.
ON_EVERY_CORE := -n auto --maxprocesses 4 --dist loadfile

.PHONY: install serve test test-slow test-exhaustive test-previous test-gpu check-vllm lint format pin wheel

install: .venv/.package

serve: install
	$(BIN)/vllm serve $(MODEL) --quantization mixedq --hf-overrides.mixedq $(RECIPE) --host $(HOST) --port $(PORT) $(ARGS)

# OpenMP threads that spin would starve the other workers.
test: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest $(ON_EVERY_CORE) $(ARGS)

test-slow: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -m 'slow and not exhaustive' $(ON_EVERY_CORE) $(ARGS)

test-exhaustive: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -m exhaustive $(ON_EVERY_CORE) $(ARGS)

test-previous: .venv-previous/.package
	OMP_WAIT_POLICY=PASSIVE .venv-previous/bin/pytest $(ON_EVERY_CORE) $(or $(ARGS),tests/engine tests/host)

# VLLM is a wheel, or a folder that holds vllm/. The default is the installed release.
check-vllm: install
	$(BIN)/python -m vllm_mixedq.engine.compat $(VLLM)

# With no GPU it fails, and says so.
test-gpu: install
	$(BIN)/pytest -v tests/gpu $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# The wheel is built from an sdist, so nothing stale gets in. auditwheel tags it with the oldest glibc that it runs on,
# which is the compiler's: CXX and NVCC_CCBIN choose another. The nvcc in .venv is used if the machine has none.
wheel: $(WHEEL_BIN)/auditwheel
	rm -rf build/wheel dist/vllm_mixedq-*.whl
	MIXEDQ_REQUIRE_KERNELS=1 TORCH_CUDA_ARCH_LIST="$(WHEEL_SMS)" VIRTUAL_ENV="$${VIRTUAL_ENV:-$(CURDIR)/.venv}" \
		$(WHEEL_BIN)/python -m build --quiet --no-isolation --outdir build/wheel
	PATH="$(abspath $(WHEEL_BIN)):$$PATH" $(WHEEL_BIN)/auditwheel repair --wheel-dir dist build/wheel/*.whl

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

# That release pins its own torch and the rest, so it gets an environment of its own.
.venv-previous/.package: Makefile pyproject.toml setup.py $(wildcard csrc/*/*) | $(UV)
	$(UV) venv -q --allow-existing --python $(PYTHON) .venv-previous
	$(UV) pip install --python .venv-previous/bin/python --compile-bytecode --reinstall-package vllm-mixedq \
		-e '.[plan,dev]' 'vllm==$(PREVIOUS_VLLM).*'
	touch $@

# Building the wheel needs neither torch nor vLLM.
.venv-wheel/bin/auditwheel: requirements.txt | $(UV)
	$(UV) venv -q --allow-existing --python $(PYTHON) .venv-wheel
	$(UV) pip install -q --python .venv-wheel/bin/python -c requirements.txt auditwheel build patchelf setuptools
	touch $@
