PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The fused CUDA kernels need nvcc. A host that has an NVIDIA driver, or asks for them, gets it from PyPI if it has none.
HAS_NVCC := $(wildcard $(if $(CUDA_HOME),$(CUDA_HOME)/bin/nvcc,$(shell command -v nvcc) /usr/local/cuda/bin/nvcc))
WANTS_CUDA := $(or $(findstring cuda,$(SHARDED_BUILD)),$(shell command -v nvidia-smi))
FETCH_NVCC := $(if $(HAS_NVCC),,$(WANTS_CUDA))
NVCC_PACKAGES := $(foreach name,cuda-nvcc cuda-crt cuda-runtime cuda-cccl nvvm,"nvidia-$(name)==13.0.*")
ifdef FETCH_NVCC
export CUDA_HOME := $(abspath $(VENV))/nvcc/nvidia/cu13
endif

.PHONY: demo test test-all test-versions lint bench clean

demo: $(VENV)/installed
	@$(BIN)/sharded generate

# Without cached bytecode, each process that the tests start would spend half a second on compiling ours.
test test-all: export PYTHONDONTWRITEBYTECODE :=

test: $(VENV)/installed
	$(BIN)/python -m pytest -rfEs -m "not slow"

test-all: test
	$(BIN)/python -m pytest -rfEs -m slow

test-versions:
	PYTHON=$(PYTHON) tools/checks/version_check.sh

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed
	$(BIN)/python tools/bench.py

clean:
	rm -rf $(VENV) .versions build *.egg-info sharded/kernels/*.so

# Set-up reports on stderr, so that the demo's stdout is the generated text alone.
$(VENV)/installed: setup.cfg setup.py $(wildcard sharded/csrc/* sharded/csrc/cuda/*)
	@echo "Setting up $(VENV)" >&2
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
ifdef FETCH_NVCC
	-@$(BIN)/pip install --quiet --upgrade --target $(VENV)/nvcc $(NVCC_PACKAGES) >&2
endif
	@$(BIN)/pip install --quiet torch==2.13.0 --editable ".[hf,diffusers,lora,int8,quantised,train,dev]" >&2
	@touch $@
