PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench clean

demo: $(VENV)/installed
	@$(BIN)/sharded generate --ranks 2

test: $(VENV)/installed
	$(BIN)/python -m pytest -rfEs

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed
	$(BIN)/python tools/bench.py

clean:
	rm -rf $(VENV) build *.egg-info sharded/kernels/*.so

# Set-up reports on stderr, so that the demo's stdout is the generated text alone.
$(VENV)/installed: setup.cfg setup.py $(wildcard sharded/csrc/* sharded/csrc/cuda/*)
	@echo "Setting up $(VENV)" >&2
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(BIN)/pip install --quiet torch==2.13.0 --editable ".[hf,dev]" >&2
	@touch $@
