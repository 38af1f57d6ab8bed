# Each target first sets up .venv. That takes Python 3.10 or later and a C++17 compiler.
PYTHON ?= python3
BIN := .venv/bin
CUDA_SOURCES := $(shell find csrc -type f) $(wildcard $(addprefix tests/*/*/*.,cuh cpp h))

# Python compiles the modules that it imports, which are far fewer than pip would.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test bench reference lint format

setup: .venv/installed .venv/engines

demo: .venv/installed
	$(BIN)/deep-ep-fast demo $(ARGS)

test: .venv/installed .venv/engines
	$(BIN)/pytest $(ARGS)

bench: .venv/installed
	$(BIN)/python bench/run.py $(ARGS)

reference: .venv/installed
	$(BIN)/pdoc deep_ep_fast -d google -t docs/reference --no-show-source -o build/reference

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(CUDA_SOURCES)
	$(BIN)/mypy

format: .venv/installed
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CUDA_SOURCES)

# Kernels are read from csrc/ when they are compiled. Only the host module needs a new build.
.venv/installed: pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*.h csrc/host/*)
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[cu13,dev,clients]"
	@# The tests need only torchtitan's model code, and none of its data loaders or loggers.
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --no-deps \
		$(foreach name,torchtitan torch_remat spmd_types,"$(name); python_version >= '3.11'")
	$(BIN)/deep-ep-fast --help >/dev/null
	touch $@

# A few Python modules of vLLM and SGLang, and none of their dependencies.
.venv/engines: constraints.txt tests/support/engines/wheels.py | .venv/installed
	$(BIN)/python tests/support/engines/wheels.py
	touch $@
